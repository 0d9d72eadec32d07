#include "train/loop/batching.h"

#include <algorithm>
#include <utility>

namespace shardkeep::train {

std::vector<MicroBatch> DealMicroBatches(Range samples, int64_t micro_batch,
                                         const Topology& topology,
                                         const std::function<Sample(int64_t)>& read) {
  std::vector<MicroBatch> batches;
  for (int64_t turn = samples.begin; turn < samples.end;
       turn += micro_batch * topology.sizes().dp) {
    MicroBatch& batch = batches.emplace_back();
    batch.first_sample = turn + topology.rank(Axis::kDp) * micro_batch;
    for (int64_t i = batch.first_sample; i < batch.first_sample + micro_batch; ++i) {
      Sample sample = read(std::min(i, samples.end - 1));
      if (i >= samples.end) std::ranges::fill(sample.labels, kNoLabel);
      batch.samples.push_back(std::move(sample));
    }
  }
  return batches;
}

}  // namespace shardkeep::train
