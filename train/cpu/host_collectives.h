#pragma once

#include <memory>

#include "ckpt/dist/communicator.h"
#include "train/device/collectives.h"

namespace shardkeep::train {

// Collective. Collectives over host memory, carried out by a thread of their own. Sums are formed
// in FP32, or FP64 for F64, in the order of the ranks, and rounded once.
std::unique_ptr<Collectives> ConnectHosts(Communicator& group, Timeout timeout);

}  // namespace shardkeep::train
