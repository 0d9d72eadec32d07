#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/dist/mesh.h"
#include "train/data/packing.h"

namespace shardkeep::train {

// A row is what a batch's size counts: one sample, or a pack of them.
struct Rows {
  std::vector<int64_t>
      cuts;             // The number of each row's first sample, and then the end of the last.
  SampleSize capacity;  // The most that a row has.

  static Rows OfOneEach(Range samples, SampleSize capacity);
  Range samples() const { return {cuts.front(), cuts.back()}; }
};

// This data-parallel rank's micro-batches, whole. They go to the ranks in turn, as in Megatron's
// sampler. A rank for which the last turn has nothing gets a sample without labels.
std::vector<MicroBatch> AssignMicroBatches(const Rows& rows, int64_t micro_batch,
                                           const DeviceMesh& mesh,
                                           const std::function<Sample(int64_t)>& read);

// This context-parallel rank's shards of them.
std::vector<MicroBatch> ShardForContext(std::vector<MicroBatch> whole, const DeviceMesh& mesh,
                                        int32_t pad_id);

}  // namespace shardkeep::train
