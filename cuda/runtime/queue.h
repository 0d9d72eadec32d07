// The CUDA stream that kernels are launched on.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "cuda/runtime/handles.h"

namespace shardkeep::cuda {

// A stream, with the device's limits and the scratch memory that a launch on it needs. One thread
// at a time may use it.
class Queue {
 public:
  Queue(int ordinal, bool small_grids);  // The arguments mean what they do in CudaSettings.
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  // Returns the stream, and makes its device this thread's current one.
  cudaStream_t stream() const {
    UseDevice(ordinal_);
    return stream_.get();
  }

  int ordinal() const { return ordinal_; }
  int multiprocessors() const { return multiprocessors_; }
  // Returns the most shared memory that one block can have.
  int max_shared_bytes() const { return max_shared_bytes_; }

  // There are two areas of scratch memory. The second is for a launcher that calls another
  // launcher.
  enum class Area : uint8_t { kFirst, kSecond };

  // Returns device memory for `count` elements. It is valid for the work that is queued up to the
  // next call for the same `area`. The call allocates only if the area has to grow.
  template <typename T>
  T* Scratch(int64_t count, Area area = Area::kFirst) {
    return reinterpret_cast<T*>(ScratchBytes(count * static_cast<int64_t>(sizeof(T)), area));
  }

 private:
  std::byte* ScratchBytes(int64_t size_bytes, Area area);

  int ordinal_;
  int multiprocessors_ = 0;
  int max_shared_bytes_ = 0;
  Stream stream_;
  // The two areas, each with its size in bytes.
  std::array<std::pair<DeviceBytes, int64_t>, 2> scratch_;
};

}  // namespace shardkeep::cuda
