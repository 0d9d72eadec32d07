#pragma once

#include <memory>

#include "ckpt/device/cuda_plugin.h"
#include "cuda/runtime/queue.h"
#include "cuda/train/host_ring.h"
#include "train/device/ops.h"

namespace shardkeep::cuda {

// It borrows the queue and the ring.
std::unique_ptr<train::Ops> MakeCudaOps(Queue& queue, HostRing& ring, const CudaSettings& settings);

}  // namespace shardkeep::cuda
