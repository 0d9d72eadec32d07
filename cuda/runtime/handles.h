// Smart pointers that own the CUDA runtime's streams, events and memory. Each is created on the
// thread's current device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace shardkeep::cuda {

// A deleter for unique_ptr that calls kRelease. It ignores a failure, since there is nobody to
// tell.
template <auto kRelease>
struct Releaser {
  void operator()(auto* handle) const { kRelease(handle); }
};

using Stream = std::unique_ptr<CUstream_st, Releaser<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Releaser<cudaEventDestroy>>;
// Freeing either kind of memory waits for the device.
using DeviceBytes = std::unique_ptr<std::byte, Releaser<cudaFree>>;
using PinnedBytes = std::unique_ptr<std::byte, Releaser<cudaFreeHost>>;

void UseDevice(int ordinal);

// The priority of a stream. The blocks of an urgent stream's kernels start before those of others
// that are waiting.
enum class Priority : uint8_t { kNormal, kUrgent };

// Returns a new stream, which does not synchronize implicitly with the default stream.
Stream NewStream(Priority priority = Priority::kNormal);

// Returns a new event. A thread that waits for it sleeps, which leaves the core to the threads that
// write a checkpoint.
Event NewEvent();
bool HasHappened(cudaEvent_t event);

// These allocate device memory or pinned host memory. They never return null, and throw OutOfMemory
// if there is no room.
DeviceBytes NewDeviceBytes(int64_t size_bytes);
PinnedBytes NewPinnedBytes(int64_t size_bytes);

}  // namespace shardkeep::cuda
