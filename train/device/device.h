// The interface between the trainer and a back end, which is the CPU or a GPU.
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

// The device on which one rank trains: its memory, a compute stream, and its connections to the
// other ranks' devices. One thread at a time may use it.
class Device {
 public:
  using Mark = int64_t;  // A point in the compute stream, which the host can wait for.

  virtual ~Device() = default;

  // Returns a description for the user, such as "cpu, 8 threads, AVX2".
  virtual std::string description() const = 0;

  virtual Ops& ops() = 0;

  // Returns what to pass as TensorOptions::device, so that saves and loads reach this device's
  // memory in order with the compute stream. Returns null if the device's memory is the host's.
  virtual std::shared_ptr<DeviceMemory> memory() { return nullptr; }

  // Allocate returns zeroed memory that is aligned to 256 bytes and never null, or throws
  // std::bad_alloc. Both calls are slow, and may wait for the device.
  virtual void* Allocate(int64_t size_bytes) = 0;
  virtual void Free(void* data, int64_t size_bytes) = 0;

  // These queue a copy of a dense matrix from or to the host. The caller may reuse `from` as soon
  // as Upload returns. Download has filled `to` once the mark that it returns has been reached.
  virtual void Upload(const void* from, const Matrix& to) = 0;
  virtual Mark Download(const Matrix& from, void* to) = 0;

  virtual bool HasReached(Mark mark) = 0;
  // Blocks until the compute stream has reached `mark`. Once the first steps have allocated their
  // memory, this is normally the only call in a step that makes the host wait for the device.
  virtual void WaitFor(Mark mark) = 0;

  // Returns collectives between the devices of the ranks in `group`, which is not used afterwards.
  // All ranks of the group must call this together.
  virtual std::unique_ptr<Collectives> Connect(Communicator& group, Timeout timeout) = 0;
};

}  // namespace shardkeep::train
