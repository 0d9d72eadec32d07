#include "cuda/runtime/queue.h"

#include "cuda/runtime/check.h"

namespace shardkeep::cuda {

Queue::Queue(int ordinal, bool small_grids) : ordinal_(ordinal) {
  UseDevice(ordinal);
  Check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, ordinal),
        "asking about the GPU");
  Check(
      cudaDeviceGetAttribute(&max_shared_bytes_, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal),
      "asking about the GPU");
  if (small_grids) multiprocessors_ = 1;
  stream_ = NewStream();
}

Queue::~Queue() {
  cudaSetDevice(ordinal_);
  cudaStreamSynchronize(stream_.get());
}

std::byte* Queue::ScratchBytes(int64_t size_bytes, Area area) {
  auto& [bytes, room_bytes] = scratch_.at(static_cast<size_t>(area));
  if (size_bytes > room_bytes) {
    if (bytes) Check(cudaStreamSynchronize(stream()), "running queued work");
    UseDevice(ordinal_);
    // A quarter is added because packed batches vary, and each slightly larger one would allocate
    // again.
    const int64_t wanted = size_bytes + size_bytes / 4;
    bytes = NewDeviceBytes(wanted);
    room_bytes = wanted;
  }
  return bytes.get();
}

}  // namespace shardkeep::cuda
