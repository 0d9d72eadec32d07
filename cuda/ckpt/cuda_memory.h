#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "ckpt/device/device_memory.h"

namespace shardkeep::cuda {

// Copies run on one stream of their own and checksums on another, both beside `caller`.
std::shared_ptr<DeviceMemory> MakeCudaMemory(int ordinal, cudaStream_t caller,
                                             bool small_grids = false);

}  // namespace shardkeep::cuda
