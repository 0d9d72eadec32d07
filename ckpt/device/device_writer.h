// Copies pieces to a device as they turn up, when their order is not known beforehand.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "ckpt/device/device_memory.h"
#include "ckpt/device/double_buffer.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// Collects pieces in one pinned buffer while the other is copied to the device. OrderAfterCaller
// must have been called on the device. Only one thread may use it.
class DeviceWriter {
 public:
  explicit DeviceWriter(DeviceMemory& device) : device_(device) {}

  // Returns the host memory for the row-major bytes of `piece`, which is in device memory. The
  // caller must fill it before the next call.
  std::byte* Stage(DType dtype, const Piece& piece);

  // Returns once all pieces are on the device.
  void Finish();

 private:
  void StartCopies();

  DeviceMemory& device_;
  std::optional<DoubleBuffer> buffers_;
  int64_t capacity_bytes_ = 0;
  int64_t turn_ = 0;
  int64_t used_bytes_ = 0;
  std::vector<DeviceCopy> copies_;
};

}  // namespace shardkeep
