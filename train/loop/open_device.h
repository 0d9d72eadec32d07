#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/device/cuda_plugin.h"
#include "train/device/device.h"

namespace shardkeep::train {

// Collective. `kind` is "auto", "cpu" or "cuda". The CPU gets the context's threads, or else this
// rank's share of the cores that it may use. "auto" is CUDA if each rank can have a GPU; where
// there is a driver but they cannot, a note says why.
std::unique_ptr<Device> OpenDevice(const std::string& kind, bool tf32, const Context& context);

// From the GPUs that each rank sees, the ordinal of the first that no earlier rank has. That suits
// launchers that show a rank all GPUs of its host, and those that show it one. Throws Error
// (kUnsupported) if a rank is left without.
std::vector<int> AssignGpus(const std::vector<std::vector<GpuInfo>>& visible);

}  // namespace shardkeep::train
