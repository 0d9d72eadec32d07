#include "cuda/runtime/handles.h"

#include <algorithm>

#include "ckpt/base/out_of_memory.h"
#include "ckpt/base/text.h"
#include "cuda/runtime/check.h"

namespace shardkeep::cuda {
namespace {

std::byte* NewBytes(cudaError_t (*allocate)(void**, size_t), int64_t size_bytes,
                    const char* where) {
  void* data = nullptr;
  const cudaError_t error = allocate(&data, std::max<int64_t>(size_bytes, 1));
  if (error == cudaErrorMemoryAllocation)
    throw OutOfMemory("no room for " + FormatBytes(size_bytes) + " more " + where + ".");
  Check(error, "allocating memory");
  return static_cast<std::byte*>(data);
}

}  // namespace

void UseDevice(int ordinal) { Check(cudaSetDevice(ordinal), "choosing the GPU"); }

Stream NewStream(Priority priority) {
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                     priority == Priority::kUrgent ? -1 : 0),
        "creating a stream");
  return Stream(stream);
}

Event NewEvent() {
  cudaEvent_t event = nullptr;
  Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync),
        "creating an event");
  return Event(event);
}

bool HasHappened(cudaEvent_t event) {
  const cudaError_t state = cudaEventQuery(event);
  if (state != cudaErrorNotReady) Check(state, "running queued work");
  return state == cudaSuccess;
}

DeviceBytes NewDeviceBytes(int64_t size_bytes) {
  return DeviceBytes(NewBytes(cudaMalloc, size_bytes, "on the GPU"));
}

PinnedBytes NewPinnedBytes(int64_t size_bytes) {
  return PinnedBytes(NewBytes(cudaMallocHost, size_bytes, "in pinned host memory"));
}

}  // namespace shardkeep::cuda
