#include "convert/model/megatron/arguments.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep::megatron {
namespace {

int64_t SizeArgument(const Value& args, std::string_view name, int64_t fallback,
                     const std::string& path) {
  constexpr int64_t kLargest = 1 << 16;
  const int64_t size = IntOf(FindField(args, name)).value_or(fallback);
  if (size < 1 || size > kLargest) {
    Fail(ErrorKind::kCorrupt, "{}: the stored argument {} is {}, which cannot be. Copy it again.",
         path, name, size);
  }
  return size;
}

Value Edited(const Value& value, const std::function<void(Value::Entries&)>& edit) {
  if (IsInstance(value)) {
    const Value* state = FindField(value.content(), "state");
    return Value::Tagged(value.tag(), WithField(value.content(), "state",
                                                Edited(state != nullptr ? *state : Value(), edit)));
  }
  Value::Entries entries = value.kind() == Value::Kind::kDict ? value.entries() : Value::Entries();
  edit(entries);
  return Value::Dict(std::move(entries));
}

std::string Dotted(const Dims& numbers) {
  std::string text;
  for (const int64_t number : numbers) text += (text.empty() ? "" : ".") + std::to_string(number);
  return text;
}

}  // namespace

Parallelism ParallelismOf(const Value& args, const std::string& path) {
  Parallelism sizes;
  sizes.tp = SizeArgument(args, "tensor_model_parallel_size",
                          SizeArgument(args, "model_parallel_size", 1, path), path);
  sizes.pp = SizeArgument(args, "pipeline_model_parallel_size", 1, path);
  sizes.vpp = SizeArgument(args, "virtual_pipeline_model_parallel_size", 1, path);
  sizes.ep = SizeArgument(args, "expert_model_parallel_size", 1, path);
  sizes.expert_tp = SizeArgument(args, "expert_tensor_parallel_size", sizes.tp, path);
  return sizes;
}

bool IsSet(const Value& args, std::string_view flag) {
  return BoolOf(FindField(args, flag)).value_or(false);
}

Value ObjectOrNone(const Source& source, std::string_view name) {
  return source.FindObject(name) ? source.ReadObject(name) : Value();
}

Value WithField(const Value& value, const std::string& name, Value field) {
  return Edited(value, [&](Value::Entries& entries) {
    const auto found = std::ranges::find(entries, Value(name), &std::pair<Value, Value>::first);
    if (found == entries.end()) {
      entries.emplace_back(name, std::move(field));
    } else {
      found->second = std::move(field);
    }
  });
}

Value WithoutField(const Value& value, const std::string& name) {
  return Edited(value, [key = Value(name)](Value::Entries& entries) {
    std::erase_if(entries, [&](const auto& entry) { return entry.first == key; });
  });
}

bool IsModelKey(std::string_view key) {
  return key == "model" || (TakeNumber(key, "model") && key.empty());
}

std::string ShardedObjectName(std::string_view key, const Dims& position, const Dims& grid) {
  return fmt::format("{}/shard_{}_{}", key, Dotted(position), Dotted(grid));
}

bool IsShardedObjectName(std::string_view name) {
  return name.find("/shard_") != std::string_view::npos;
}

std::optional<std::string_view> After(std::string_view text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return std::nullopt;
  return text.substr(prefix.size());
}

std::optional<int64_t> TakeNumber(std::string_view& text, std::string_view prefix) {
  const std::optional<std::string_view> rest = After(text, prefix);
  if (!rest) return std::nullopt;
  const std::string_view digits = rest->substr(0, rest->find_first_not_of("0123456789"));
  const std::optional<int64_t> number = ParseDecimal(digits);
  if (number) text = rest->substr(digits.size());
  return number;
}

}  // namespace shardkeep::megatron
