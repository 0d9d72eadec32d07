// What the engine needs of an accelerator to save and load its memory. All sizes, strides and
// positions here count bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Where the bytes of a box lie in a strided array. They are taken in row-major order, and offsets
// count from the box's first byte.
struct ByteLayout {
  struct Loop {
    int64_t count = 0;
    int64_t stride = 0;
  };

  int64_t run_bytes = 0;  // The length of each contiguous run.
  // The loops that lead from run to run, innermost first. There are at most kMaxDimensions.
  std::vector<Loop> loops;
};

// A copy between the bytes at `positions` of a box in device memory, and pinned host memory that
// holds them without gaps.
struct DeviceCopy {
  std::byte* data = nullptr;
  ByteLayout layout;
  Range positions;
  std::byte* host = nullptr;
};

// A box in device memory whose checksum is wanted.
struct DeviceDigest {
  const std::byte* data = nullptr;
  ByteLayout layout;
  int64_t size_bytes = 0;
  ByteLayout in_tensor;
  int64_t bytes_to_end = 0;  // The distance from the box's first byte to the end of the tensor.
};

// One device, and the stream on which the caller works with it. All methods are safe from any
// thread, and throw Error (kDevice) on failure.
class DeviceMemory {
 public:
  enum class Direction : uint8_t { kToHost, kToDevice };

  // Work that runs on the device beside the caller's. Destroying it waits as Wait does, but reports
  // no error.
  class Work {
   public:
    virtual ~Work() = default;
    virtual void Wait() = 0;
  };

  virtual ~DeviceMemory() = default;

  // Returns whether StartDigests computes DigestTerms. Otherwise it computes fingerprints (see
  // ckpt/digest/fingerprint.h), which serve to compare replicas but not to check a copy.
  virtual bool has_digest_terms() const { return true; }

  // Makes the work that is started from now on run after all that the caller has queued so far.
  virtual void OrderAfterCaller() = 0;

  // Pins `host`, which is whole pages, for as long as the result lives. The result may outlive this
  // object.
  virtual std::shared_ptr<void> Pin(MutableByteSpan host) = 0;

  virtual std::unique_ptr<Work> StartCopies(Direction direction,
                                            std::span<const DeviceCopy> copies) = 0;

  // Starts to compute the DigestTerm or the fingerprint of each of `boxes`. The result's Wait
  // writes them to `terms`. No bytes of the boxes leave the device.
  virtual std::unique_ptr<Work> StartDigests(std::span<const DeviceDigest> boxes,
                                             std::span<uint64_t> terms) = 0;
};

}  // namespace shardkeep
