// Gives saves and loads access to tensors in a GPU's memory.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "ckpt/device/device_memory.h"

namespace shardkeep::cuda {

// Returns the DeviceMemory of GPU `ordinal`. Copies run on one stream of their own and checksums on
// another, both beside the caller's stream `caller`. `small_grids` is as in CudaSettings.
std::shared_ptr<DeviceMemory> MakeCudaMemory(int ordinal, cudaStream_t caller,
                                             bool small_grids = false);

}  // namespace shardkeep::cuda
