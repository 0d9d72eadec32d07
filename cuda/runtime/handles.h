// Owners of the runtime's objects. Each is made on the thread's current device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace shardkeep::cuda {

// For a unique_ptr. There is nobody to tell if releasing fails.
template <auto kRelease>
struct Releaser {
  void operator()(auto* handle) const { kRelease(handle); }
};

using Stream = std::unique_ptr<CUstream_st, Releaser<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Releaser<cudaEventDestroy>>;
// Freeing either waits for the device.
using DeviceBytes = std::unique_ptr<std::byte, Releaser<cudaFree>>;
using PinnedBytes = std::unique_ptr<std::byte, Releaser<cudaFreeHost>>;

void UseDevice(int ordinal);

// The blocks of an urgent stream's kernels start before those of others that are waiting.
enum class Priority : uint8_t { kNormal, kUrgent };

// It has no implicit order with the default stream.
Stream NewStream(Priority priority = Priority::kNormal);

// Waiting for it sleeps, which leaves the core to the threads that write a checkpoint.
Event NewEvent();
bool HasHappened(cudaEvent_t event);

// Both throw OutOfMemory, and never give null.
DeviceBytes NewDeviceBytes(int64_t size_bytes);
PinnedBytes NewPinnedBytes(int64_t size_bytes);

}  // namespace shardkeep::cuda
