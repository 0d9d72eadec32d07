// Staging buffers for copies between a device and the host.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>

#include "ckpt/device/device_memory.h"
#include "ckpt/memory/buffer_pool.h"

namespace shardkeep {

// Two pinned buffers, so that the host can work on one while the device copies the other. Turn t
// uses the buffer that turn t - 2 did. Only one thread may use it.
class DoubleBuffer {
 public:
  DoubleBuffer(DeviceMemory& device, int64_t size_bytes)
      : device_(device),
        size_bytes_(RoundUp(size_bytes, 4 * kKiB)),
        memory_(2 * size_bytes_),
        pin_(device.Pin({memory_.data(), static_cast<size_t>(memory_.size())})) {}

  // Waits until the device is done with the buffer of `turn`, and returns that buffer.
  std::byte* Await(int64_t turn) {
    if (const std::unique_ptr<DeviceMemory::Work> work = std::move(work_[turn % 2])) work->Wait();
    return memory_.data() + turn % 2 * size_bytes_;
  }

  void Start(int64_t turn, DeviceMemory::Direction direction, std::span<const DeviceCopy> copies) {
    work_[turn % 2] = device_.StartCopies(direction, copies);
  }

 private:
  DeviceMemory& device_;
  int64_t size_bytes_;
  AlignedBuffer memory_;
  std::shared_ptr<void> pin_;
  std::array<std::unique_ptr<DeviceMemory::Work>, 2> work_;
};

}  // namespace shardkeep
