#include "convert/formats/torch/apex.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "convert/containers/pickle/python.h"
#include "convert/containers/stored/assembly.h"
#include "convert/containers/stored/record.h"
#include "convert/containers/torch/scalars.h"
#include "convert/formats/torch/flatten.h"

namespace shardkeep {
namespace {

// Each pair is an attribute of a bucket, and its name in apex's form that holds whole tensors.
constexpr auto kShards = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"params_shard", "param"},
    {"param_remainders_shard", "param_remainders"},
    {"exp_avg_shard", "exp_avg"},
    {"exp_avg_sq_shard", "exp_avg_sq"},
});

const Value* BucketsOf(const Value& state_dict) {
  return FieldOf(FindField(state_dict, "state"), "buckets");
}

bool HasBuckets(const Value& state_dict) {
  const Value::Items& buckets = ItemsOf(BucketsOf(state_dict));
  return !buckets.empty() && FindField(buckets[0], "exp_avg_sq_shard") != nullptr &&
         FindField(buckets[0], "fragments") != nullptr;
}

// Puts the parameters' state together from the fragments in the ranks' buckets.
class BucketJoiner {
 public:
  void AddRank(const Value& state_dict, const TorchFile& file) {
    path_ = file.path;
    if (!HasBuckets(state_dict)) FailMalformed("a rank's state has no buckets");
    for (const Value& bucket : ItemsOf(BucketsOf(state_dict))) {
      for (const Value& fragment : ItemsOf(FindField(bucket, "fragments")))
        AddFragment(parameters_[NumberOf(fragment, state_dict)], fragment, bucket, file);
    }
  }

  bool IsComplete() const {
    return std::ranges::all_of(
        parameters_, [](const auto& entry) { return entry.second.held == entry.second.size; });
  }

  // Adds each parameter's tensors under the name `state`. They are flat, since apex stores no
  // shapes.
  void AddTo(Assembly& assembly, const std::string& state) && {
    bool has_halves = false;
    for (auto& [number, parameter] : parameters_) {
      const std::string name = ChildName(&state, number);
      for (auto& [key, chunks] : parameter.chunks) {
        const DType dtype = chunks[0].array.dtype;
        assembly.AddTensor(ChildName(&name, key), dtype, {parameter.size}, std::move(chunks));
      }
      has_halves |=
          !parameter.chunks.contains("param") && parameter.chunks.contains("param_remainders");
    }
    if (!has_halves) return;
    assembly.context().Note(
        fmt::format("{}: apex stored only the low half of each master weight, as "
                    "'param_remainders', and the high half is the model's bf16 weight.",
                    assembly.path()));
  }

 private:
  struct Parameter {
    int64_t size = 0;
    int64_t held = 0;
    std::map<std::string, std::vector<Chunk>> chunks;
  };

  [[noreturn]] void FailMalformed(std::string_view problem) const {
    Fail(ErrorKind::kCorrupt,
         "{}: the state of apex's DistributedFusedAdam is damaged: {}. Use an earlier checkpoint.",
         path_, problem);
  }

  const Value& ItemAt(const Value* list, const Value* index) const {
    const int64_t place = IntOf(index).value_or(-1);
    if (place < 0 || place >= std::ssize(ItemsOf(list)))
      FailMalformed("a fragment belongs to no parameter");
    return ItemsOf(list)[place];
  }

  int64_t NumberOf(const Value& fragment, const Value& state_dict) const {
    const Value& group =
        ItemAt(FindField(state_dict, "param_groups"), FindField(fragment, "param_group_id"));
    const std::optional<int64_t> number =
        IntOf(&ItemAt(FindField(group, "params"), FindField(fragment, "param_id")));
    if (!number) FailMalformed("a parameter has no number");
    return *number;
  }

  Range RangeOf(const Value& fragment, std::string_view name) const {
    const Dims ends = DimsOf(FindField(fragment, name)).value_or(Dims());
    if (ends.size() != 2 || ends[0] < 0 || ends[0] > ends[1] || ends[1] > kMaxElements)
      FailMalformed(fmt::format("a fragment has no valid {}", name));
    return {ends[0], ends[1]};
  }

  void AddFragment(Parameter& parameter, const Value& fragment, const Value& bucket,
                   const TorchFile& file) const {
    parameter.size = std::max(parameter.size, RangeOf(fragment, "param_range").end);
    if (!BoolOf(FindField(fragment, "in_local_shard")).value_or(false)) return;
    const Range elements = RangeOf(fragment, "shard_param_range");
    const int64_t from = RangeOf(fragment, "shard_range").begin;
    parameter.held += elements.size();
    if (elements.end > parameter.size || parameter.held > kMaxElements)
      FailMalformed("a fragment lies outside its parameter");
    for (const auto& [attribute, key] : kShards) {
      const StoredArray* shard = file.ArrayOf(FindField(bucket, attribute));
      if (shard == nullptr) continue;
      for (Chunk& chunk : FlatChunks(WholeBox({elements.end}), elements, *shard, from))
        parameter.chunks[std::string(key)].push_back(std::move(chunk));
    }
  }

  std::string path_;
  std::map<int64_t, Parameter> parameters_;
};

// Returns where a vector of bytes lies in its file, or nothing unless it is stored there contiguous
// and uncompressed.
std::optional<Range> PlaceOf(const StoredArray* array) {
  if (array == nullptr || array->dtype != DType::kU8 || array->shape.size() != 1 ||
      !IsRowMajor(*array) || array->record->place().inflated_bytes) {
    return std::nullopt;
  }
  const int64_t begin = array->record->place().bytes.begin + array->offset;
  return Range{begin, begin + array->shape[0]};
}

Value StepOf(const Value& state_dict, const TorchFile& file, const FileSet& files) {
  const Value* step = FieldOf(FindField(state_dict, "state"), "step");
  return step != nullptr ? ScalarOf("step", *step, file, files).value_or(Value()) : Value();
}

void AddAll(Assembly& assembly, const std::string& name, BucketJoiner joiner,
            const Value& state_dict, const TorchFile& file) {
  const std::string* parent = name.empty() ? nullptr : &name;
  const std::string state = ChildName(parent, "state");
  std::move(joiner).AddTo(assembly, state);
  assembly.AddObject(ChildName(&state, "step"), StepOf(state_dict, file, assembly.files()));
  AddState(assembly, ChildName(parent, "param_groups"), *FindField(state_dict, "param_groups"),
           file);
  assembly.context().Note(fmt::format(
      "{}: apex's first state-dict format has no shapes, so the tensors under {} are flat.",
      file.path, Quoted(state)));
}

bool AddGathered(Assembly& assembly, const std::string& name, const Value::Items& ranks,
                 const TorchFile& file) {
  if (!std::ranges::all_of(
          ranks, [&](const Value& rank) { return PlaceOf(file.ArrayOf(&rank)).has_value(); })) {
    assembly.context().Note(
        fmt::format("{}: apex's 'gathered_states' are pickled or compressed bytes here, which "
                    "cannot be opened in place. They are kept as they are.",
                    file.path));
    return false;
  }
  BucketJoiner joiner;
  std::optional<TorchFile> first;
  FileSet& files = assembly.files();
  for (const Value& rank : ranks) {
    const StoredArray* bytes = file.ArrayOf(&rank);
    TorchFile nested = ReadTorchFile(files, bytes->record->place().file, PlaceOf(bytes));
    joiner.AddRank(nested.root, nested);
    if (!first) {
      first = std::move(nested);
    } else if (StepOf(nested.root, nested, files) != StepOf(first->root, *first, files)) {
      Fail(ErrorKind::kCorrupt,
           "{}: the ranks in apex's 'gathered_states' are at different steps. Use an earlier "
           "checkpoint.",
           file.path);
    }
  }
  if (FindField(first->root, "param_groups") == nullptr || !joiner.IsComplete()) {
    Fail(ErrorKind::kCorrupt,
         "{}: the {} in apex's 'gathered_states' do not hold each element once. A rank's state is "
         "missing or stands twice; use an earlier checkpoint.",
         file.path, Counted(std::ssize(ranks), "rank"));
  }
  AddAll(assembly, name, std::move(joiner), first->root, *first);
  return true;
}

// Adds the result of state_dict(gather_on_root=False). Returns false if it holds only one rank's
// share.
bool AddLocal(Assembly& assembly, const std::string& name, const Value& value,
              const TorchFile& file) {
  BucketJoiner joiner;
  joiner.AddRank(value, file);
  if (!joiner.IsComplete()) {
    assembly.context().Note(
        fmt::format("{}: this is one rank's share of apex's state, so it stays in its buckets, and "
                    "no parameter's state is put together.",
                    file.path));
    return false;
  }
  AddAll(assembly, name, std::move(joiner), value, file);
  return true;
}

}  // namespace

bool AddApexState(Assembly& assembly, const std::string& name, const Value& value,
                  const TorchFile& file) {
  const Value::Items& ranks = ItemsOf(FindField(value, "gathered_states"));
  if (!ranks.empty()) return AddGathered(assembly, name, ranks, file);
  return HasBuckets(value) && FindField(value, "param_groups") != nullptr &&
         AddLocal(assembly, name, value, file);
}

}  // namespace shardkeep
