#pragma once

#include <cstdint>

#include "cuda/runtime/queue.h"
#include "cuda/train/host_ring.h"

namespace shardkeep::cuda {

// Whether attention on tensor cores agrees with the FP32 kernels on this GPU, forward and backward,
// in a small case with heads of this size. It allocates, and waits for the device.
bool TensorCoresAgree(Queue& queue, HostRing& ring, int64_t head_size);

}  // namespace shardkeep::cuda
