// Collectives between ranks that train on CPUs.
#pragma once

#include <memory>

#include "ckpt/dist/communicator.h"
#include "train/device/collectives.h"

namespace shardkeep::train {

// Returns collectives over host memory for the ranks of `group`. A background thread, or the thread
// that awaits a call, carries them out. Sums are formed in FP32, or in FP64 for F64, in the order
// of the ranks, and are rounded once. All ranks must call this together.
std::unique_ptr<Collectives> ConnectHosts(Communicator& group, Timeout timeout);

}  // namespace shardkeep::train
