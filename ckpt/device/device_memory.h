// What the engine needs of an accelerator to save and load its memory. It all counts bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Where a box's bytes lie in an array, in their row-major order, counted from the first of them.
struct ByteLayout {
  struct Loop {
    int64_t count = 0;
    int64_t stride = 0;
  };

  int64_t run_bytes = 0;    // So many follow each other.
  std::vector<Loop> loops;  // From run to run, innermost first. At most kMaxDimensions.
};

// Some bytes of a box in device memory, and pinned host memory that has them without gaps.
struct DeviceCopy {
  std::byte* data = nullptr;
  ByteLayout layout;
  Range positions;
  std::byte* host = nullptr;
};

// A box in device memory whose DigestTerm is wanted.
struct DeviceDigest {
  const std::byte* data = nullptr;
  ByteLayout layout;
  int64_t size_bytes = 0;
  ByteLayout in_tensor;
  int64_t bytes_to_end = 0;  // From the box's first byte to the end of the tensor.
};

// One device, and the stream on which the caller works with it. Safe from any thread. Failures are
// Error (kDevice).
class DeviceMemory {
 public:
  enum class Direction : uint8_t { kToHost, kToDevice };

  // Work that runs beside the caller's. Destroying it waits too, but reports nothing.
  class Work {
   public:
    virtual ~Work() = default;
    virtual void Wait() = 0;
  };

  virtual ~DeviceMemory() = default;

  // Work that is started from now on runs after all that the caller has queued so far.
  virtual void OrderAfterCaller() = 0;

  // Pins whole pages for as long as the result lives, which may be longer than this does.
  virtual std::shared_ptr<void> Pin(MutableByteSpan host) = 0;

  virtual std::unique_ptr<Work> StartCopies(Direction direction,
                                            std::span<const DeviceCopy> copies) = 0;

  // Wait fills `terms`, one for each box. No bytes of the boxes leave the device.
  virtual std::unique_ptr<Work> StartDigests(std::span<const DeviceDigest> boxes,
                                             std::span<uint64_t> terms) = 0;
};

}  // namespace shardkeep
