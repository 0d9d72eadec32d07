// The flat buffers that hold a rank's weights and gradients, and the reduction of the gradients
// over data-parallel ranks.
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
#include "train/optim/weight_gathers.h"

namespace shardkeep::train {

// The ranks that have the same weights, arranged as a grid. Reduced gradients and optimizer state
// are sharded over `distributed`, and replicated over `redundant`.
struct DataParallelGroups {
  Collectives* distributed = nullptr;
  Collectives* redundant = nullptr;
  // Whether the forward pass makes calls in other groups before it has used all weights.
  bool interleaves_with_others = false;
};

struct BucketOptions {
  // The dtype of the weights, and of the gradients that are not declared FP32.
  DType dtype = DType::kF32;
  bool with_grads = true;
  bool all_fp32_grads = false;
  int64_t bucket_bytes = 100 * kMiB;
  // If true, a bucket is reduced as soon as the backward pass has filled it. On a GPU its new
  // weights are also gathered during the next forward pass.
  bool overlap = true;
};

// Owns the memory of a rank's weights and gradients, and reduces the gradients over the
// data-parallel ranks. Parameters lie side by side in flat arrays, so a bucket is reduced and
// gathered in place.
class GradientBuckets {
 public:
  // The `elements` of a flattened parameter that lie in a shard, from `offset` in that shard on.
  struct Fragment {
    const Parameter* parameter = nullptr;
    Range elements;
    int64_t offset = 0;
  };

  // The vectors of one bucket. `weight_shard` and `grad_shard` are this rank's parts of `weights`
  // and `grads`.
  struct Bucket {
    Matrix weights;
    Matrix grads;
    Matrix weight_shard;
    Matrix grad_shard;
    // The parameters' parts in this rank's shard, in ascending order. The gaps between them hold
    // zeros.
    std::vector<Fragment> fragments;
  };

  // Gives each of `parameters` its zeroed weights and gradient. The gradient is absent unless
  // `options.with_grads` is set. The parameters must be in the order of the forward pass.
  GradientBuckets(std::span<Parameter* const> parameters, const BucketOptions& options,
                  const DataParallelGroups& groups, Device& device, Memory& memory);

  const std::vector<Bucket>& buckets() const { return buckets_; }
  const DataParallelGroups& groups() const { return groups_; }
  // Returns the all-gathers of the weights. After an update, whoever reads a bucket's or a
  // parameter's weights must await them first.
  WeightGathers& gathers() const { return *gathers_; }

  int64_t weight_bytes() const;
  int64_t grad_bytes() const;

  // A training step calls ZeroGrads, may then call MarkDone for each parameter whose gradient is
  // complete, and then calls FinishReduction. After that, each `grad_shard` holds the sum over all
  // ranks.
  void ZeroGrads();
  void MarkDone(const Parameter& parameter);
  void FinishReduction();

  // Adds the weights to `state`, with `prefix` in front of each name. It awaits their all-gathers,
  // so a save or a load may use `state` until the next update. All ranks must call this together.
  void DescribeWeights(std::string_view prefix, StateDict& state) const;

  // Adds values that are laid out like this rank's shards, such as a moment, to `state`, with
  // `prefix` in front of each name. `shard_of` returns the values for a bucket's index. They are in
  // the memory of `device`, or of the host if that is null.
  void DescribeShards(std::string_view prefix, const std::function<Matrix(size_t)>& shard_of,
                      const std::shared_ptr<DeviceMemory>& device, StateDict& state) const;

 private:
  // The parameters that share a gradient dtype and a `partial_over` group, and so one pair of flat
  // arrays.
  struct Pool {
    DType grad_dtype = DType::kF32;
    Collectives* partial_over = nullptr;
    std::vector<Parameter*> parameters;
    Buffer weights;
    Buffer grads;
  };

  struct Reduction {
    int parameters = 0;
    int awaited = 0;  // The number of the bucket's parameters whose gradients are not complete.
    bool is_started = false;
    Collectives::Ticket ticket = 0;
  };

  void Place(Pool& pool, const BucketOptions& options, Memory& memory,
             std::vector<WeightGathers::Bucket>& gathered);
  void StartReduction(size_t bucket);

  DataParallelGroups groups_;
  Device& device_;
  std::vector<Pool> pools_;
  std::map<std::string, const Pool*> partial_pools_;
  std::vector<Bucket> buckets_;
  std::vector<Reduction> reductions_;  // The state of each bucket's reduction.
  // The buckets that each parameter lies in, for the parameters whose reduction may start during
  // the backward pass.
  std::map<const Parameter*, std::vector<size_t>> early_buckets_;
  std::unique_ptr<WeightGathers> gathers_;
};

}  // namespace shardkeep::train
