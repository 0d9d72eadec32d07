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

std::byte* Queue::ScratchBytes(int64_t size_bytes) {
  if (size_bytes > scratch_bytes_) {
    if (scratch_) Check(cudaStreamSynchronize(stream()), "running queued work");
    UseDevice(ordinal_);
    scratch_ = NewDeviceBytes(size_bytes);
    scratch_bytes_ = size_bytes;
  }
  return scratch_.get();
}

}  // namespace shardkeep::cuda
