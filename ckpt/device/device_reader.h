// Loads tensors into device memory.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "ckpt/device/device_memory.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// A function that fills pieces in host memory, each in the dtype that is given for it.
using HostReader = std::function<void(std::span<const TensorRead>, std::span<const DType>)>;

// Fills `reads`, which are in device memory. It uses two pinned buffers: `read` fills one while
// the other is copied to the device. OrderAfterCaller must have been called on `device`.
void ReadToDevice(DeviceMemory& device, std::span<const TensorRead> reads,
                  std::span<const DType> dtypes, const HostReader& read);

}  // namespace shardkeep
