// The keys under which Megatron's optimizers store their state.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/model/value.h"

namespace shardkeep::megatron {

inline constexpr std::string_view kMaster = "param";
inline constexpr std::string_view kPlainMaster = "fp32_param";
inline constexpr std::string_view kShardingTypeField = "param_state_sharding_type";
inline constexpr std::string_view kFullyReshardable = "fully_reshardable";

// "[chained_C.]optimizer.state.STATE.WEIGHT"
struct StateKey {
  std::string state;
  std::string weight;

  static std::optional<StateKey> Parse(std::string_view name);
  std::string Name() const;  // Without the chain.
};

// "[chained_C.]optimizer.distributed.dp_group_idx_G.REST": of one model-parallel rank.
struct GroupKey {
  std::optional<int64_t> chain;  // If there are several optimizers, as with expert parallelism.
  int64_t group = 0;
  std::string rest;

  static std::optional<GroupKey> Parse(std::string_view name);
  std::string Name() const;
};

// A REST of "gbuf_idx_B.dtype_(P, Q)[.bucket_idx_K].STATE".
struct BucketKey {
  int64_t buffer = 0;
  std::string dtypes;             // "torch.bfloat16, torch.float32": of weights and gradients.
  std::optional<int64_t> bucket;  // Empty where all buckets of the buffer lie end to end.
  std::string state;

  static std::optional<BucketKey> Parse(std::string_view rest);
  std::string Name() const;
};

// The object "optimizer" is one optimizer's fields, or a dict of those by number.
Value::Items SplitChain(const Value& optimizer);
Value JoinChain(const Value::Items& optimizers);

}  // namespace shardkeep::megatron
