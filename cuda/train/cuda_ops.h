// The GPU's implementation of the operations in train/device/ops.h.
#pragma once

#include <memory>

#include "ckpt/device/cuda_plugin.h"
#include "cuda/runtime/queue.h"
#include "cuda/train/host_ring.h"
#include "train/device/ops.h"

namespace shardkeep::cuda {

// Returns operations that queue their work on `queue`. They borrow `queue` and `ring`.
std::unique_ptr<train::Ops> MakeCudaOps(Queue& queue, HostRing& ring, const CudaSettings& settings);

}  // namespace shardkeep::cuda
