// Lists the two things that FindBucketLayout must match: the flat buffers that Megatron's
// distributed optimizer has stored, and the parameters that they should hold.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "convert/model/megatron/arguments.h"
#include "convert/model/megatron/weights.h"

namespace shardkeep::megatron {

// The indices of one bucket's flat tensors, by the state that each holds, such as "param" or
// "exp_avg".
using BucketTensors = std::map<std::string, size_t>;

// Throws Error (kUnsupported), which gives `reason` why the parameters in the buckets cannot be
// named.
[[noreturn]] void FailUnproved(const Source& source, const std::string& reason);

// A gradient buffer, of which a rank has one for each virtual pipeline stage and dtype. It lists
// its buckets by their index in `Inventory::buckets`.
struct Buffer {
  std::vector<size_t> buckets;
  bool is_coalesced = false;  // If true, all its buckets are stored end to end as a single one.
};

// Identifies a set of ranks, one from each pipeline stage, whose buffers of one dtype together hold
// one slice of the whole model.
struct Pipeline {
  bool is_expert = false;  // True if the buffers belong to the separate optimizer of the experts.
  DType dtype = DType::kBF16;
  // The rank within a stage. Tensor-parallel ranks vary fastest, then expert-parallel ones.
  int64_t rank = 0;

  friend auto operator<=>(const Pipeline&, const Pipeline&) = default;
};

struct Inventory {
  Parallelism sizes;
  bool has_expert_optimizer = false;
  bool has_one_dtype = true;
  std::vector<BucketTensors> buckets;
  // The buffers of each pipeline, by pipeline stage and then in the order of the virtual stages.
  std::map<Pipeline, std::map<int64_t, std::vector<Buffer>>> pipelines;
};

// Lists the optimizer's buffers in `source`. Throws Error (kUnsupported) if no order of the
// parameters could be proved for them, as when a rank's buckets or the master weights are missing.
Inventory TakeInventory(const Source& source);

// The part of one parameter that one rank holds.
struct Shard {
  size_t weight = 0;
  std::vector<Box> boxes;
  bool is_replica = false;

  friend bool operator==(const Shard&, const Shard&) = default;
};

// Returns the shards that the buffers of `pipeline` should hold. They are in the buffers' order,
// which is the reverse of the order in which a model of this `style` registers its parameters.
std::vector<Shard> ExpectedShards(const Source& source, const Inventory& inventory,
                                  const Pipeline& pipeline, ModuleStyle style);

}  // namespace shardkeep::megatron
