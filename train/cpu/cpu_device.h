#pragma once

#include <memory>

#include "train/device/device.h"

namespace shardkeep::train {

// The host as a Device. Work runs before its call returns, on `threads` threads, the caller's among
// them. Several may be in use at once, each from its own thread. Throws Error (kUnsupported) if
// oneDNN cannot be loaded.
std::unique_ptr<Device> OpenCpuDevice(int threads);

}  // namespace shardkeep::train
