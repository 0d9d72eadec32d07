// Helpers with which kernels read and write matrices. The dtype is a value, not a template
// argument: the branch is the same for all threads, and one kernel serves every mixture of F32 and
// BF16.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/grid.cuh"
#include "train/device/bf16.h"
#include "train/device/matrix.h"

namespace shardkeep::cuda {

// The number of elements in a chunk, which is one 128-bit access in BF16, and one Philox block of a
// dropout mask.
inline constexpr int kChunk = 8;

struct Chunk {
  float values[kChunk] = {};

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// The place of a chunk in a matrix: `count` elements of one row, at most kChunk.
struct ChunkPlace {
  int64_t row;
  int64_t column;
  int count;

  __device__ ChunkPlace InRow(int64_t other) const { return {other, column, count}; }
  __device__ ChunkPlace Shifted(int64_t columns) const { return {row, column + columns, count}; }
};

__device__ __forceinline__ ChunkPlace ChunkAt(int64_t row, int64_t column, int64_t columns) {
  return {row, column, static_cast<int>(Least<int64_t>(kChunk, columns - column))};
}

__device__ __forceinline__ float LowBf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float HighBf16(uint32_t pair) {
  return __uint_as_float(pair & 0xffff0000);
}

// A train::Matrix of F32 or BF16 as a kernel's argument. Its elements are read and written as
// floats.
class Rows {
 public:
  Rows() = default;
  Rows(const train::Matrix& x)  // NOLINT(google-explicit-constructor)
      : data_(static_cast<std::byte*>(x.data)),
        stride_(x.stride),
        is_bf16_(x.dtype == DType::kBF16) {}

  __device__ explicit operator bool() const { return data_ != nullptr; }

  __device__ __forceinline__ int64_t stride() const { return stride_; }

  template <typename T>
  __device__ __forceinline__ T* At(int64_t row, int64_t column) const {
    return reinterpret_cast<T*>(data_) + (row * stride_ + column);
  }

  __device__ __forceinline__ float Get(int64_t row, int64_t column) const {
    return is_bf16_ ? LowBf16(*At<uint16_t>(row, column)) : *At<float>(row, column);
  }

  template <bool kAsOnHost = false>
  __device__ __forceinline__ void Set(int64_t row, int64_t column, float value) const {
    if (is_bf16_) {
      *At<uint16_t>(row, column) = static_cast<uint16_t>(Pack<kAsOnHost>(value, 0));
    } else {
      *At<float>(row, column) = value;
    }
  }

  // Returns the elements at `at`. The rest of the chunk is zero.
  __device__ __forceinline__ Chunk Load(ChunkPlace at) const {
    if (!IsVector(at)) {
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < at.count) chunk[i] = Get(at.row, at.column + i);
      }
      return chunk;
    }
    if (is_bf16_) {
      const uint4 x = *reinterpret_cast<const uint4*>(At<uint16_t>(at.row, at.column));
      return {{LowBf16(x.x), HighBf16(x.x), LowBf16(x.y), HighBf16(x.y), LowBf16(x.z),
               HighBf16(x.z), LowBf16(x.w), HighBf16(x.w)}};
    }
    const auto* halves = reinterpret_cast<const float4*>(At<float>(at.row, at.column));
    const float4 a = halves[0];
    const float4 b = halves[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  // Stores `x` at `at`. If kAsOnHost is set, a NaN gets the same BF16 bits as on the host, and not
  // the hardware's own.
  template <bool kAsOnHost = false>
  __device__ __forceinline__ void Store(ChunkPlace at, const Chunk& x) const {
    if (!IsVector(at)) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < at.count) Set<kAsOnHost>(at.row, at.column + i, x[i]);
      }
    } else if (is_bf16_) {
      // Without the intrinsic, the compiler merges these wide stores with the narrow ones of the
      // first branch.
      __stwb(reinterpret_cast<uint4*>(At<uint16_t>(at.row, at.column)),
             uint4{Pack<kAsOnHost>(x[0], x[1]), Pack<kAsOnHost>(x[2], x[3]),
                   Pack<kAsOnHost>(x[4], x[5]), Pack<kAsOnHost>(x[6], x[7])});
    } else {
      auto* halves = reinterpret_cast<float4*>(At<float>(at.row, at.column));
      __stwb(halves, float4{x[0], x[1], x[2], x[3]});
      __stwb(halves + 1, float4{x[4], x[5], x[6], x[7]});
    }
  }

 private:
  template <bool kAsOnHost>
  static __device__ __forceinline__ uint32_t Pack(float low, float high) {
    return kAsOnHost ? uint32_t{train::RoundToBf16(high)} << 16 | train::RoundToBf16(low)
                     : PackBf16(low, high);
  }

  __device__ __forceinline__ bool IsVector(ChunkPlace at) const {
    const int64_t offset = (at.row * stride_ + at.column) * (is_bf16_ ? 2 : 4);
    return at.count == kChunk && (reinterpret_cast<uintptr_t>(data_) + offset) % 16 == 0;
  }

  std::byte* data_ = nullptr;
  int64_t stride_ = 0;
  bool is_bf16_ = false;
};

__device__ __forceinline__ Chunk operator+(Chunk a, const Chunk& b) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) a[i] += b[i];
  return a;
}

__device__ __forceinline__ Chunk operator*(Chunk a, const Chunk& b) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) a[i] *= b[i];
  return a;
}

__device__ __forceinline__ float SumOf(const Chunk& x) {
  return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

template <typename T>
T* DataOf(const train::Matrix& x) {
  return static_cast<T*>(x.data);
}

// Spreads a matrix of this shape over a grid, with one thread for each chunk.
struct Chunks {
  int64_t rows;
  int64_t columns;

  Grid GridOn(const Queue& queue) const {
    return GridFor(queue, rows * CeilDiv(columns, kChunk), kThreads);
  }

  template <typename Body>
  __device__ __forceinline__ void ForEach(Body body) const {
    const int64_t per_row = CeilDiv(columns, kChunk);
    for (int64_t i = GridThread(); i < rows * per_row; i += GridThreads()) {
      const int64_t row = i / per_row;
      body(ChunkAt(row, (i - row * per_row) * kChunk, columns));
    }
  }
};

// Calls `body` with each of this thread's chunks of `row`. kRowThreads threads share the row, and
// are a warp or a block.
template <int kRowThreads, typename Body>
__device__ __forceinline__ void ForChunksOfRow(int64_t row, int64_t columns, Body body) {
  for (int64_t column = threadIdx.x % kRowThreads * kChunk; column < columns;
       column += kRowThreads * kChunk) {
    body(ChunkAt(row, column, columns));
  }
}

}  // namespace shardkeep::cuda
