// The back end that trains on the CPU.
#pragma once

#include <memory>

#include "train/device/device.h"

namespace shardkeep::train {

// The choice of which implementations of the arithmetic a CPU device uses.
struct CpuPaths {
  bool avx2 = false;    // Whether to use the AVX2 kernels, and not those that any processor runs.
  bool onednn = false;  // Whether oneDNN computes the large matrix products.

  // Returns the fastest choice for this processor.
  static CpuPaths Fastest();
};

// Returns a Device that computes on the host. Each operation finishes before its call returns, and
// uses up to `threads` threads, including the caller's. Several devices may be in use at once, each
// from its own thread. Throws Error (kUnsupported) if this processor lacks what `paths` asks for,
// or if oneDNN is needed and cannot be loaded.
std::unique_ptr<Device> OpenCpuDevice(int threads, CpuPaths paths = CpuPaths::Fastest());

}  // namespace shardkeep::train
