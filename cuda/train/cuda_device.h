#pragma once

#include <memory>
#include <string>

#include "ckpt/device/cuda_plugin.h"
#include "train/device/device.h"

namespace shardkeep::cuda {

std::unique_ptr<train::Device> MakeCudaDevice(const CudaSettings& settings,
                                              const std::string& name);

}  // namespace shardkeep::cuda
