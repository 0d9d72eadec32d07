#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "cuda/runtime/handles.h"

namespace shardkeep::cuda {

// A stream, and what a launch on it needs to know. For one thread at a time.
class Queue {
 public:
  Queue(int ordinal, bool small_grids);  // As in CudaSettings.
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  // Also makes the device this thread's current one.
  cudaStream_t stream() const {
    UseDevice(ordinal_);
    return stream_.get();
  }

  int ordinal() const { return ordinal_; }
  int multiprocessors() const { return multiprocessors_; }
  int max_shared_bytes() const { return max_shared_bytes_; }  // Of one block.

  // The second is for a launcher that calls another.
  enum class Area : uint8_t { kFirst, kSecond };

  // Device memory for the work that is queued up to the next call for that area. Only growing it
  // allocates.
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
  std::array<std::pair<DeviceBytes, int64_t>, 2> scratch_;  // With their sizes.
};

}  // namespace shardkeep::cuda
