#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/state_dict.h"
#include "train/device/memory.h"
#include "train/optim/parameter.h"

namespace shardkeep::train {

// The ranks with the same weights, as a grid. Reduced gradients and optimizer state are sharded
// over `distributed`, and repeated over `redundant`.
struct DataParallelGroups {
  Collectives* distributed = nullptr;
  Collectives* redundant = nullptr;
};

struct BucketOptions {
  DType dtype = DType::kF32;  // Of the weights, and of gradients that are not declared FP32.
  bool with_grads = true;
  bool all_fp32_grads = false;
  int64_t bucket_bytes = 100 * kMiB;
  bool overlap = true;  // Reduce a bucket as soon as the backward pass has filled it.
};

// The memory of a rank's weights and gradients, and their data-parallel traffic. Parameters lie
// side by side in flat arrays, so a bucket is reduced and gathered in place.
class GradientBuckets {
 public:
  // Part of a flattened parameter, which starts at `offset` in a shard.
  struct Fragment {
    const Parameter* parameter = nullptr;
    Range elements;
    int64_t offset = 0;
  };

  // All are vectors. A shard is this rank's part.
  struct Bucket {
    Matrix weights;
    Matrix grads;
    Matrix weight_shard;
    Matrix grad_shard;
    std::vector<Fragment> fragments;  // Of the shard, ascending. The gaps between them are zero.
  };

  // Gives each parameter its memory, zeroed. `parameters` are in the order of the forward pass.
  GradientBuckets(std::span<Parameter* const> parameters, const BucketOptions& options,
                  const DataParallelGroups& groups, Device& device, Memory& memory);

  const std::vector<Bucket>& buckets() const { return buckets_; }
  const DataParallelGroups& groups() const { return groups_; }

  int64_t weight_bytes() const;
  int64_t grad_bytes() const;

  // A step calls ZeroGrads, then perhaps MarkDone for parameters whose gradients have all their
  // terms, then FinishReduction. After that each `grad_shard` is the sum over all ranks.
  void ZeroGrads();
  void MarkDone(const Parameter& parameter);
  void FinishReduction();

  // Adds the weights, each name with `prefix` in front.
  void DescribeWeights(std::string_view prefix, StateDict& state) const;

  // The same for values that are laid out like the shards, such as a moment. `shard_of` gives
  // those of a bucket, in the memory of `device`, or else of the host.
  void DescribeShards(std::string_view prefix, const std::function<Matrix(size_t)>& shard_of,
                      const std::shared_ptr<DeviceMemory>& device, StateDict& state) const;

 private:
  // The parameters that share a gradient dtype and a group to be summed over.
  struct Pool {
    DType grad_dtype = DType::kF32;
    Collectives* partial_over = nullptr;
    std::vector<Parameter*> parameters;
    Buffer weights;
    Buffer grads;
  };

  struct Reduction {
    int parameters = 0;
    int awaited = 0;  // Those of them that are not done.
    bool is_started = false;
    Collectives::Ticket ticket = 0;
  };

  void Place(Pool& pool, const BucketOptions& options, Memory& memory);
  void StartReduction(size_t bucket);

  DataParallelGroups groups_;
  Device& device_;
  std::vector<Pool> pools_;
  std::map<std::string, const Pool*> partial_pools_;
  std::vector<Bucket> buckets_;
  std::vector<Reduction> reductions_;  // One for each bucket.
  // The buckets of the parameters whose reduction may start early.
  std::map<const Parameter*, std::vector<size_t>> early_buckets_;
};

}  // namespace shardkeep::train
