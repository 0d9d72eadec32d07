// What the ranks of a large job would send to rank 0, made by the real packing code. No tensor has
// memory, and nothing crosses a network.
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
  // The tensors that a rank describes, in the order of their names. Ranks with the same number of
  // `stage_of` describe the same.
  std::function<std::vector<TensorInfo>(int stage)> tensors_of;
  std::function<int(int rank)> stage_of = [](int) { return 0; };
  // Adds a rank's boxes of each of its tensors.
  std::function<void(int rank, BoxPacker& packer)> add_boxes;
};

// Each of `tensors` is cut by rows over all ranks. They have `shapes` different shapes in all.
SimulatedJob RowShards(int tensors, int ranks, int shapes);

// Llama 3.1 405B has 126 layers. Each parameter has BF16 weights, and F32 master weights and
// moments.
// Cut by rows over `shards` ranks, and repeated over the rest.
SimulatedJob LlamaFsdp(int layers, int ranks, int shards);
// Tensor and pipeline parallel. Weights are repeated over dp, and the optimizer's state lies in
// flat buckets that are each cut over dp, as in Megatron. If `bucket_elements` is given, buckets
// have that size wherever tensors end, as in apex.
SimulatedJob LlamaFlatBuckets(int layers, int tp, int pp, int dp, int64_t bucket_elements = 0);

// A state with the descriptions of a rank, over memory that must not be touched.
StateDict StateOf(const SimulatedJob& job, int rank);

// What has arrived on rank 0 by the end of the gathering.
struct Gathered {
  std::vector<std::string> schema_fingerprints;
  std::vector<std::string> pattern_fingerprints;
  std::vector<std::string> schemas;  // From the ranks that are asked, in order.
  std::vector<std::string> patterns;
  std::vector<std::string> boxes;

  int64_t SizeBytes() const;
  PackedJob Unpack() &&;
};

Gathered Gather(const SimulatedJob& job);

}  // namespace shardkeep::bench
