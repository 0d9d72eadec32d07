// All the code that only nvcc can compile. The tests' emulator has its own version of this file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace shardkeep::cuda {

template <typename... Parameters, typename... Arguments>
cudaError_t StartKernel(void (*kernel)(Parameters...), const cudaLaunchConfig_t& config,
                        const Arguments&... arguments) {
  constexpr size_t kSharedBytesWithoutAsking = 48 << 10;
  if (config.dynamicSmemBytes > kSharedBytesWithoutAsking) {
    const cudaError_t error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(config.dynamicSmemBytes));
    if (error != cudaSuccess) return error;
  }
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Returns the block's dynamic shared memory, which is aligned to 16 bytes.
__device__ __forceinline__ void* SharedBytes() {
  extern __shared__ uint4 shared[];
  return shared;
}

// Rounds `low` and `high` to BF16, to nearest even, and returns them as the two halves of one word.
__device__ __forceinline__ uint32_t PackBf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// These return their argument, with no instruction, but hide from the compiler how it was computed.
// Sums with it then stay as they are written, and are not rearranged into many invariants of a
// loop, each of which takes a register.
__device__ __forceinline__ int Opaque(int x) {
  asm("" : "+r"(x));
  return x;
}
template <typename T>
__device__ __forceinline__ const T* Opaque(const T* x) {
  asm("" : "+l"(x));
  return x;
}

// Returns 2^x in one instruction. It differs from exp2f only in that a result below 2^-126 is 0.
__device__ __forceinline__ float Exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ __forceinline__ uint32_t SharedAddress(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Starts an asynchronous copy of kBytes, which is 4 or 16, from `global` to `shared`. If `is_read`
// is false, it writes zeros instead.
template <int kBytes>
__device__ __forceinline__ void StartSharedCopy(void* shared, const void* global, bool is_read) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
                 "l"(__cvta_generic_to_global(global)), "r"(is_read ? 16 : 0)
                 : "memory");
  } else {
    static_assert(kBytes == 4);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(shared)),
                 "l"(__cvta_generic_to_global(global)), "r"(is_read ? 4 : 0)
                 : "memory");
  }
}

// Waits for the copies that this thread has started with StartSharedCopy.
__device__ __forceinline__ void AwaitSharedCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Loads four 8 x 8 matrices of BF16 with the whole warp. In lane 8m + r, `row` points to row r of
// matrix m. Lane 4g + t gets elements 2t and 2t + 1 of row g of each matrix, or of column g if
// kTransposed is set.
template <bool kTransposed>
__device__ __forceinline__ uint4 LoadMatrices(const uint16_t* row) {
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(SharedAddress(row))
                 : "memory");
  }
  return m;
}

// Adds the product of a 16 x 16 and a 16 x 8 matrix of BF16 to `sum`, with the whole warp. The
// operands are in PTX's layouts for m16n8k16.
__device__ __forceinline__ void MultiplyMatrices(uint4 a, uint32_t b0, uint32_t b1,
                                                 float (&sum)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

}  // namespace shardkeep::cuda
