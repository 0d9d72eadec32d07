// Stands in for cuda/kernels/machine.cuh, and for what nvcc has built in.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): kernels use the global names.

#include <bit>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "tests/cuda/emulator/blocks.h"
#include "tests/cuda/emulator/tensor_cores.h"
#include "tests/cuda/emulator/waits.h"
#include "train/device/bf16.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef __forceinline__
#undef __launch_bounds__
#undef __grid_constant__
#undef __shared__  // Kernels use only dynamic shared memory, whose bounds can be checked.
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __syncthreads() ::shardkeep::emulator::Barrier(SHARDKEEP_THIS_WAIT)
#define AwaitSharedCopies() ::shardkeep::emulator::AwaitCopies(SHARDKEEP_THIS_WAIT)

namespace shardkeep::cuda {

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }
// These round as the intrinsics do, because this file is compiled with -ffp-contract=off.
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __expf(float x) { return exp2f(x * 1.44269504F); }

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) << (shift & 31) >> 32);
}

template <typename T>
void __stwb(T* to, T value) {
  *to = value;
}

inline void atomicXor(unsigned long long* to, unsigned long long bits) { *to ^= bits; }

template <typename T>
T __shfl_sync(unsigned mask, T value, unsigned lane) {
  if (mask != 0xffffffff || lane >= 32) emulator::Trap("a shuffle is not of a whole warp");
  emulator::LaneValue mine = {};
  std::memcpy(mine.data(), &value, sizeof value);
  std::memcpy(&value, emulator::ShareWithWarp(mine)[lane].data(), sizeof value);
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}
// NOLINTEND(bugprone-reserved-identifier)

template <typename... Parameters, typename... Arguments>
cudaError_t StartKernel(void (*kernel)(Parameters...), const cudaLaunchConfig_t& config,
                        const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096 &&
                (std::is_trivially_copyable_v<Parameters> && ...));
  return emulator::QueueKernel(config, [kernel, copies = std::tuple<Parameters...>(arguments...)] {
    std::apply(kernel, copies);
  });
}

inline void* SharedBytes() { return emulator::BlockMemory(); }

inline uint32_t PackBf16(float low, float high) {
  const auto round = [](float x) -> uint32_t { return isnan(x) ? 0x7fff : train::RoundToBf16(x); };
  return round(high) << 16 | round(low);
}

template <typename T>
T Opaque(T x) {
  return x;
}

inline float Exp2(float x) { return x < -126 ? 0 : exp2f(x); }

template <int kBytes>
void StartSharedCopy(void* shared, const void* global, bool is_read) {
  emulator::StartCopy(shared, is_read ? global : nullptr, kBytes);
}

template <bool kTransposed>
uint4 LoadMatrices(const uint16_t* row) {
  return emulator::LoadFourMatrices(row, kTransposed);
}

inline void MultiplyMatrices(uint4 a, uint32_t b0, uint32_t b1, float (&sum)[4]) {
  emulator::MultiplyAndAdd(a, b0, b1, sum);
}

}  // namespace shardkeep::cuda
