// The two sides of the question that FindBucketLayout answers: the buffers, and the parameters.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "convert/model/megatron/arguments.h"
#include "convert/model/megatron/weights.h"

namespace shardkeep::megatron {

// The flat tensors of one bucket, by state: "param", "exp_avg" and so on.
using BucketTensors = std::map<std::string, size_t>;

// Throws Error (kUnsupported), which gives `reason` why the parameters in the buckets cannot be
// named.
[[noreturn]] void FailUnproved(const Source& source, const std::string& reason);

// A rank has one for each virtual stage and dtype. It lists its buckets by their place in
// `Inventory::buckets`.
struct Buffer {
  std::vector<size_t> buckets;
  bool is_coalesced = false;  // Its one "bucket" is all of them, end to end.
};

// The ranks, one from each pipeline stage, whose buffers of one dtype hold between them one slice
// of the whole model.
struct Pipeline {
  bool is_expert = false;  // Of the optimizer that has the experts to itself.
  DType dtype = DType::kBF16;
  int64_t rank = 0;  // Within a stage. Tensor-parallel ranks vary fastest, then expert ones.

  friend auto operator<=>(const Pipeline&, const Pipeline&) = default;
};

struct Inventory {
  Parallelism sizes;
  bool has_expert_optimizer = false;
  bool has_one_dtype = true;
  std::vector<BucketTensors> buckets;
  // By stage, and then by virtual stage.
  std::map<Pipeline, std::map<int64_t, std::vector<Buffer>>> pipelines;
};

// Throws Error (kUnsupported) for buckets that cannot be proved whatever their order.
Inventory TakeInventory(const Source& source);

// What one rank holds of one parameter.
struct Shard {
  size_t weight = 0;
  std::vector<Box> boxes;
  bool is_replica = false;

  friend bool operator==(const Shard&, const Shard&) = default;
};

// What the buffers of a pipeline should hold, in their order: the reverse of registration.
std::vector<Shard> ExpectedShards(const Source& source, const Inventory& inventory,
                                  const Pipeline& pipeline, ModuleStyle style);

}  // namespace shardkeep::megatron
