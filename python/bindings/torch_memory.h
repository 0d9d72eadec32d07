// Lets the engine save and load the memory of GPUs through torch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ckpt/device/device_memory.h"
#include "python/bindings/casters.h"

namespace shardkeep::python {

// A DeviceMemory that passes its work to a DeviceTensors of the package's _devices/_tensors.py.
//
// The engine is not given the tensors' real addresses. Each is a dense array at an address that
// Place makes up, and its copies are ranges of its row-major bytes. So only torch knows a tensor's
// strides and its GPU, and a state may span several GPUs.
class TorchMemory final : public DeviceMemory {
 public:
  // Borrows `tensors`, which must outlive every call of a method. Plans keep this object for
  // longer than a save lasts, and must not keep the tensors alive.
  explicit TorchMemory(nb::handle tensors) : tensors_(tensors) {}

  // Forgets all that has been placed, and borrows other `tensors`.
  void Restart(nb::handle tensors) {
    tensors_ = tensors;
    starts_ = {0};
  }

  // Returns the address of the next of the DeviceTensors' tensors, which has `size_bytes`.
  std::byte* Place(int64_t size_bytes);

  bool has_digest_terms() const override { return false; }
  void OrderAfterCaller() override;
  std::shared_ptr<void> Pin(MutableByteSpan host) override;
  std::unique_ptr<Work> StartCopies(Direction direction,
                                    std::span<const DeviceCopy> copies) override;
  std::unique_ptr<Work> StartDigests(std::span<const DeviceDigest> boxes,
                                     std::span<uint64_t> terms) override;

 private:
  struct Location {
    size_t tensor = 0;
    int64_t offset = 0;
  };

  // Returns where the dense bytes at `address` begin.
  Location Locate(const std::byte* address, const ByteLayout& layout) const;

  nb::handle tensors_;
  // The offset at which each tensor starts, followed by the total size.
  std::vector<int64_t> starts_ = {0};
};

}  // namespace shardkeep::python
