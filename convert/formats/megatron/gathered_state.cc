#include "convert/formats/megatron/gathered_state.h"

#include "ckpt/base/fail.h"

namespace shardkeep::megatron {
namespace {

const Value::Entries& EntriesOf(const Value& value, const TorchFile& file) {
  if (value.kind() == Value::Kind::kDict) return value.entries();
  Fail(ErrorKind::kCorrupt,
       "{}: this is not the state of Megatron's distributed optimizer. Copy it again.", file.path);
}

// Returns the pair of dtypes in `key` as Python prints it, without the brackets.
std::string DTypeNames(const Value& key) {
  std::string names;
  for (const Value& dtype : IsSequence(key) ? key.items() : Value::Items{key}) {
    if (!names.empty()) names += ", ";
    names += HasTag(dtype, kGlobalTag) ? StringOf(&dtype.content()).value_or("") : "";
  }
  return names;
}

void AddStates(Assembly& assembly, GroupKey& group, BucketKey key, const Value& states,
               const TorchFile& file) {
  for (const auto& [name, state] : EntriesOf(states, file)) {
    key.state = KeyName(name);
    group.rest = key.Name();
    if (const StoredArray* array = file.ArrayOf(&state)) {
      assembly.AddTensor(group.Name(), *array);
    } else if (key.state != "numel_unpadded") {
      assembly.LeaveOut(group.Name(), "it has the padded buckets of an early version");
    }
  }
}

}  // namespace

void AddGatheredState(Assembly& assembly, GroupKey group, const Value& state,
                      const TorchFile& file) {
  for (const auto& [key, by_dtype] : EntriesOf(state, file)) {
    const std::optional<int64_t> buffer = IntOf(&key);
    if (!buffer) continue;  // Other keys, such as "buckets_coalesced", only describe the layout.
    for (const auto& [dtypes, states] : EntriesOf(by_dtype, file))
      AddStates(assembly, group, {*buffer, DTypeNames(dtypes), std::nullopt, ""}, states, file);
  }
}

}  // namespace shardkeep::megatron
