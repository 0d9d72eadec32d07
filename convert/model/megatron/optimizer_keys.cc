#include "convert/model/megatron/optimizer_keys.h"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "convert/containers/pickle/python.h"
#include "convert/model/megatron/arguments.h"

namespace shardkeep::megatron {

std::optional<StateKey> StateKey::Parse(std::string_view name) {
  const bool is_chained = TakeNumber(name, "chained_").has_value();
  const auto rest = After(name, is_chained ? ".optimizer.state." : "optimizer.state.");
  if (!rest) return std::nullopt;
  const size_t dot = rest->find('.');
  if (dot == std::string_view::npos) return std::nullopt;
  return StateKey{std::string(rest->substr(0, dot)), std::string(rest->substr(dot + 1))};
}

std::string StateKey::Name() const { return fmt::format("optimizer.state.{}.{}", state, weight); }

std::optional<GroupKey> GroupKey::Parse(std::string_view name) {
  constexpr std::string_view kPrefix = ".optimizer.distributed.dp_group_idx_";
  const std::optional<int64_t> chain = TakeNumber(name, "chained_");
  const std::optional<int64_t> group = TakeNumber(name, kPrefix.substr(chain ? 0 : 1));
  if (!group || !name.starts_with('.')) return std::nullopt;
  return GroupKey{chain, *group, std::string(name.substr(1))};
}

std::string GroupKey::Name() const {
  return fmt::format("{}optimizer.distributed.dp_group_idx_{}.{}",
                     chain ? fmt::format("chained_{}.", *chain) : "", group, rest);
}

std::optional<BucketKey> BucketKey::Parse(std::string_view rest) {
  const std::optional<int64_t> buffer = TakeNumber(rest, "gbuf_idx_");
  const std::optional<std::string_view> dtypes = After(rest, ".dtype_(");
  if (!buffer || !dtypes) return std::nullopt;
  const size_t close = dtypes->find(')');
  if (close == std::string_view::npos) return std::nullopt;
  rest = dtypes->substr(close + 1);
  const std::optional<int64_t> bucket = TakeNumber(rest, ".bucket_idx_");
  if (!rest.starts_with('.')) return std::nullopt;
  return BucketKey{*buffer, std::string(dtypes->substr(0, close)), bucket,
                   std::string(rest.substr(1))};
}

std::string BucketKey::Name() const {
  return fmt::format("gbuf_idx_{}.dtype_({}){}.{}", buffer, dtypes,
                     bucket ? fmt::format(".bucket_idx_{}", *bucket) : "", state);
}

Value::Items SplitChain(const Value& optimizer) {
  if (IsSequence(optimizer)) return optimizer.items();
  if (optimizer.kind() != Value::Kind::kDict || optimizer.entries().empty()) return {};
  Value::Items chain(optimizer.entries().size());
  for (const auto& [key, fields] : optimizer.entries()) {
    const int64_t index = IntOf(&key).value_or(-1);
    if (index < 0 || index >= std::ssize(chain)) return {optimizer};
    chain[index] = fields;
  }
  return chain;
}

Value JoinChain(const Value::Items& optimizers) {
  if (optimizers.size() == 1) return optimizers[0];
  Value::Entries entries;
  for (const Value& fields : optimizers) entries.emplace_back(entries.size(), fields);
  return Value::Dict(std::move(entries));
}

}  // namespace shardkeep::megatron
