#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "ckpt/device/device_memory.h"
#include "ckpt/dist/communicator.h"
#include "train/device/collectives.h"
#include "train/device/matrix.h"
#include "train/device/ops.h"

namespace shardkeep::train {

// Where one rank trains: its memory, a compute stream, and links to the other ranks' devices. For
// one thread at a time.
class Device {
 public:
  using Mark = int64_t;  // A place in the compute stream.

  virtual ~Device() = default;

  // Such as "cpu, 8 threads, AVX2".
  virtual std::string description() const = 0;

  virtual Ops& ops() = 0;

  // For TensorOptions::device, ordered after the compute stream. Null if its memory is the host's.
  virtual std::shared_ptr<DeviceMemory> memory() { return nullptr; }

  // Zeroed, aligned to 256 bytes, and never null. Both are slow, and may wait for the device.
  // Throws std::bad_alloc.
  virtual void* Allocate(int64_t size_bytes) = 0;
  virtual void Free(void* data, int64_t size_bytes) = 0;

  // Both are queued, for a dense matrix. The host's memory is free again when Upload returns, and
  // is filled once the mark that Download returns has been reached.
  virtual void Upload(const void* from, const Matrix& to) = 0;
  virtual Mark Download(const Matrix& from, void* to) = 0;

  virtual bool HasReached(Mark mark) = 0;
  // The only call of a step's that makes the host wait for the device.
  virtual void WaitFor(Mark mark) = 0;

  // Collective over `group`, which is not used afterwards.
  virtual std::unique_ptr<Collectives> Connect(Communicator& group, Timeout timeout) = 0;
};

}  // namespace shardkeep::train
