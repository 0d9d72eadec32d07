#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ckpt/base/bytes.h"
#include "train/strategy/strategy.h"

namespace shardkeep::train {

// This data-parallel rank's micro-batches of the run's `samples`. They go to the ranks in turn, as
// in Megatron's sampler. Samples with no labels fill the last turn.
std::vector<MicroBatch> DealMicroBatches(Range samples, int64_t micro_batch,
                                         const Topology& topology,
                                         const std::function<Sample(int64_t)>& read);

}  // namespace shardkeep::train
