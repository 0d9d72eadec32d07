#pragma once

#include <memory>

#include "train/device/device.h"

namespace shardkeep::train {

// Which code runs.
struct CpuPaths {
  bool avx2 = false;    // Otherwise, code that any processor runs.
  bool onednn = false;  // For large matrix products.

  // For this processor.
  static CpuPaths Fastest();
};

// The host as a Device. Work runs before its call returns, on `threads` threads, the caller's among
// them. Several may be in use at once, each from its own thread. Throws Error (kUnsupported) if
// this processor lacks what `paths` asks for, or oneDNN is needed and cannot be loaded.
std::unique_ptr<Device> OpenCpuDevice(int threads, CpuPaths paths = CpuPaths::Fastest());

}  // namespace shardkeep::train
