// A self-test that the trainer runs before it trusts a GPU's tensor cores with attention.
#pragma once

#include <cstdint>

#include "cuda/runtime/queue.h"
#include "cuda/train/host_ring.h"

namespace shardkeep::cuda {

// Returns whether attention on tensor cores agrees with the FP32 kernels on this GPU, forward and
// backward, in a small case with heads of `head_size`. It allocates, and waits for the device.
bool TensorCoresAgree(Queue& queue, HostRing& ring, int64_t head_size);

}  // namespace shardkeep::cuda
