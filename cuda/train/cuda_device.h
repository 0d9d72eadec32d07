// The back end that trains on a GPU.
#pragma once

#include <memory>
#include <string>

#include "ckpt/device/cuda_plugin.h"
#include "train/device/device.h"

namespace shardkeep::cuda {

// Opens the GPU that `settings` choose. `name` is the GPU's name in the device's description.
std::unique_ptr<train::Device> MakeCudaDevice(const CudaSettings& settings,
                                              const std::string& name);

}  // namespace shardkeep::cuda
