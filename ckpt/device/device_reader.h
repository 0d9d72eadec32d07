#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "ckpt/device/device_memory.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Fills pieces in host memory, which has these dtypes.
using HostReader = std::function<void(std::span<const TensorRead>, std::span<const DType>)>;

// Fills pieces in device memory, after the caller's work on it, through two pinned buffers: `read`
// fills one while the other is copied.
void ReadToDevice(DeviceMemory& device, std::span<const TensorRead> reads,
                  std::span<const DType> dtypes, const HostReader& read);

}  // namespace shardkeep
