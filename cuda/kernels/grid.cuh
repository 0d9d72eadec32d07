// Helpers that launch kernels, and that let their threads share work. All grids have one dimension.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ckpt/base/bytes.h"
#include "cuda/kernels/machine.cuh"
#include "cuda/runtime/check.h"
#include "cuda/runtime/queue.h"

namespace shardkeep::cuda {

inline constexpr int kLanes = 32;
inline constexpr int kWarps = 8;
inline constexpr int kThreads = kLanes * kWarps;
inline constexpr unsigned kAllLanes = 0xffffffff;

struct Grid {
  int64_t blocks = 0;
  int64_t shared_bytes = 0;
  int threads = kThreads;
};

// Returns the grid for a kernel that loops over `items` items, of which a block takes `per_block`
// at a time.
inline Grid GridFor(const Queue& queue, int64_t items, int per_block, int64_t shared_bytes = 0) {
  constexpr int64_t kBlocksPerMultiprocessor = 16;
  return {std::min(CeilDiv(items, per_block), queue.multiprocessors() * kBlocksPerMultiprocessor),
          shared_bytes};
}

// Queues `kernel` on `queue`. `doing` describes the launch in an error, as for Check.
template <typename... Parameters, typename... Arguments>
void Launch(const Queue& queue, Grid grid, const char* doing, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;  // CUDA rejects an empty grid.
  if (grid.blocks > INT32_MAX) FailCuda(cudaErrorInvalidConfiguration, doing);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = queue.stream();
  Check(StartKernel(kernel, config, arguments...), doing);
}

template <typename T>
__device__ __forceinline__ T* Shared() {
  return static_cast<T*>(SharedBytes());
}

template <typename T>
__device__ __forceinline__ T Least(T a, T b) {
  return a < b ? a : b;
}

__device__ __forceinline__ bool IsAligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

__device__ __forceinline__ int Lane() { return static_cast<int>(threadIdx.x % kLanes); }
__device__ __forceinline__ int Warp() { return static_cast<int>(threadIdx.x / kLanes); }

__device__ __forceinline__ int64_t GridThread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}
__device__ __forceinline__ int64_t GridThreads() { return int64_t{gridDim.x} * blockDim.x; }
__device__ __forceinline__ int64_t GridWarp() { return GridThread() / kLanes; }
__device__ __forceinline__ int64_t GridWarps() { return GridThreads() / kLanes; }

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// A function object that returns the larger of two floats, ignoring NaN.
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines `value` with `join` over each group of kWidth consecutive lanes. All lanes of a group
// get the same bits.
template <int kWidth = kLanes, typename T, typename Join>
__device__ __forceinline__ T ReduceLanes(T value, Join join) {
#pragma unroll
  for (int distance = kWidth / 2; distance > 0; distance /= 2) {
    value = join(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

inline constexpr int64_t kReductionBytes = kWarps * sizeof(double);

// Combines `value` with `join` over a block of kThreads threads, which needs kReductionBytes of
// shared memory. All threads get the result.
template <typename T, typename Join>
__device__ __forceinline__ T ReduceBlock(T value, Join join) {
  T* const by_warp = Shared<T>();
  value = ReduceLanes(value, join);
  if (Lane() == 0) by_warp[Warp()] = value;
  __syncthreads();
  value = ReduceLanes<kWarps>(by_warp[Lane() % kWarps], join);
  __syncthreads();
  return value;
}

}  // namespace shardkeep::cuda
