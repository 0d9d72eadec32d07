// Parses and builds the keys under which Megatron's optimizers store their state.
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

// The key of one parameter's state, which has the form "[chained_C.]optimizer.state.STATE.WEIGHT".
struct StateKey {
  std::string state;
  std::string weight;

  static std::optional<StateKey> Parse(std::string_view name);
  std::string Name() const;  // Returns the key without a "chained_C." prefix.
};

// The key of something that one model-parallel rank of the distributed optimizer stores. It has the
// form "[chained_C.]optimizer.distributed.dp_group_idx_G.REST".
struct GroupKey {
  // The optimizer's number, if there are several, as with expert parallelism.
  std::optional<int64_t> chain;
  int64_t group = 0;
  std::string rest;

  static std::optional<GroupKey> Parse(std::string_view name);
  std::string Name() const;
};

// The `GroupKey::rest` of a bucket, which has the form "gbuf_idx_B.dtype_(P,
// Q)[.bucket_idx_K].STATE".
struct BucketKey {
  int64_t buffer = 0;
  // The dtypes of weights and gradients, such as "torch.bfloat16, torch.float32".
  std::string dtypes;
  // The bucket's number, or nothing if all buckets of the buffer are stored end to end.
  std::optional<int64_t> bucket;
  std::string state;

  static std::optional<BucketKey> Parse(std::string_view rest);
  std::string Name() const;
};

// Megatron's object "optimizer" holds the fields of one optimizer, or a dict of several by number.
// SplitChain returns a list with the fields of each optimizer, and JoinChain does the reverse.
Value::Items SplitChain(const Value& optimizer);
Value JoinChain(const Value::Items& optimizers);

}  // namespace shardkeep::megatron
