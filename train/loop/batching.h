// Divides a global batch into the micro-batches of the data-parallel and context-parallel ranks.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ckpt/base/bytes.h"
#include "ckpt/dist/mesh.h"
#include "train/data/packing.h"

namespace shardkeep::train {

// The rows of a global batch. A row is the unit that a batch's size counts: one sample, or one pack
// of samples.
struct Rows {
  std::vector<int64_t>
      cuts;             // The number of each row's first sample, and then the end of the last row.
  SampleSize capacity;  // The most tokens that a row has.

  static Rows OfOneEach(Range samples, SampleSize capacity);
  Range samples() const { return {cuts.front(), cuts.back()}; }
};

// Returns this data-parallel rank's micro-batches, each of up to `micro_batch` rows, before any
// split for context parallelism. They go to the ranks in turn, as in Megatron's sampler. If no rows
// are left for a rank in the last round, it gets one sample without labels. `read` returns the
// sample with a given number.
std::vector<MicroBatch> AssignMicroBatches(const Rows& rows, int64_t micro_batch,
                                           const DeviceMesh& mesh,
                                           const std::function<Sample(int64_t)>& read);

// Returns this context-parallel rank's shard of each of the micro-batches in `whole`.
std::vector<MicroBatch> ShardForContext(std::vector<MicroBatch> whole, const DeviceMesh& mesh,
                                        int32_t pad_id);

}  // namespace shardkeep::train
