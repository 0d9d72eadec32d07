// Makes what the ranks of a large job would send to rank 0 to plan a save, with the real packing
// code. No tensor has memory, and nothing crosses a network.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ckpt/model/sharding.h"
#include "ckpt/model/state_dict.h"
#include "ckpt/plan/packed_description.h"

namespace shardkeep::bench {

struct SimulatedJob {
  int ranks = 0;
  // `tensors_of` returns the tensors that the ranks of a pipeline stage describe, in the order of
  // their names. `stage_of` returns a rank's stage.
  std::function<std::vector<TensorInfo>(int stage)> tensors_of;
  std::function<int(int rank)> stage_of = [](int) { return 0; };
  // Adds to `packer` the boxes that `rank` has of each of its tensors.
  std::function<void(int rank, BoxPacker& packer)> add_boxes;
};

// Returns a job with `tensors` tensors, each of which is cut by rows over all `ranks`. They have
// `shapes` different shapes in all.
SimulatedJob RowShards(int tensors, int ranks, int shapes);

// Returns a job that trains Llama 3.1 405B, which really has 126 `layers`. Each parameter has BF16
// weights, and F32 master weights and moments. Each tensor is cut by rows over `shards` ranks, and
// replicated over the rest.
SimulatedJob LlamaFsdp(int layers, int ranks, int shards);
// Returns a job that trains the model of LlamaFsdp with tensor and pipeline parallelism. Weights
// are replicated over dp, and the optimizer state lies in flat buckets that are each cut over dp,
// as in Megatron. If `bucket_elements` is given, buckets have that size wherever tensors end, as in
// apex.
SimulatedJob LlamaFlatBuckets(int layers, int tp, int pp, int dp, int64_t bucket_elements = 0);

// Returns the StateDict that `rank` would save. Its tensors point to memory that must not be
// touched.
StateDict StateOf(const SimulatedJob& job, int rank);

// The messages that rank 0 has received by the end of the gathering.
struct Gathered {
  std::vector<std::string> schema_fingerprints;
  std::vector<std::string> pattern_fingerprints;
  // The distinct schemas, from the ranks that are asked for them, in order.
  std::vector<std::string> schemas;
  std::vector<std::string> patterns;
  std::vector<std::string> boxes;

  int64_t SizeBytes() const;
  PackedJob Unpack() &&;
};

Gathered Gather(const SimulatedJob& job);

}  // namespace shardkeep::bench
