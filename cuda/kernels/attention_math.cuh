// The two matrix products of tiled attention, each in FP32 and on tensor cores.
//
// A warp owns 16 rows of one side, queries or keys, and meets kOthers rows of the other side at a
// time. Both sides are tiles in shared memory, with one token's head in each row, padded with
// zeros.
#pragma once

#include <cstdint>

#include "cuda/kernels/rows.cuh"

namespace shardkeep::cuda {

inline constexpr int kWarpRows = 16;
inline constexpr int kQuad = 4;  // A quad is this many lanes, which share a row.

// A matrix of 16 x kColumns values in a warp's registers, laid out as the tensor cores leave them.
// In every 8 columns, lane 4g + t has columns 2t and 2t + 1 of rows g and g + 8.
template <int kColumns>
struct Fragment {
  float values[kColumns / 8][4] = {};

  static __device__ __forceinline__ int RowOf(int half) { return Lane() / kQuad + 8 * half; }
  static __device__ __forceinline__ int FirstColumn() { return Lane() % kQuad * 2; }

  // Calls body(block, i, half, column) for each of this lane's values[block][i], which lies in row
  // RowOf(half).
  template <typename Body>
  static __device__ __forceinline__ void ForEach(Body body) {
#pragma unroll
    for (int block = 0; block < kColumns / 8; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) body(block, i, i / 2, 8 * block + FirstColumn() + i % 2);
    }
  }
};

// The source of a tile: one head of some consecutive tokens in a matrix.
struct HeadRows {
  Rows matrix;
  int64_t first_row;
  int count;  // The number of tokens. The tile's later rows are zeros.
  int64_t column;
  int size;
  // An optional mask. A row where it is 0 is read as zeros, whatever it holds.
  const int32_t* mask;

  __device__ __forceinline__ bool Has(int row, int at) const {
    return row < count && at < size && (mask == nullptr || mask[first_row + row] != 0);
  }
};

// The products in plain FP32, for any dtype, alignment and head size. Heads that are wider than
// kOutputs take several blocks, each of which computes all scores.
struct Fp32Math {
  using Element = float;
  static constexpr int kOthers = 16;
  static constexpr int kOutputs = 64;

  // Returns the stride of a tile's rows. Its padding puts the rows that a warp reads together into
  // different banks.
  static constexpr int Stride(int head_size) { return (head_size + 7) / 8 * 8 + 4; }

  static __device__ __forceinline__ void Fill(float* tile, int rows, const HeadRows& from) {
    const int chunks = Stride(from.size) / kChunk;
    for (int i = threadIdx.x; i < rows * chunks; i += blockDim.x) {
      const int row = i / chunks;
      const int at = i % chunks * kChunk;
      Chunk x;
      if (from.Has(row, at)) {
        x = from.matrix.Load(ChunkAt(from.first_row + row, at, from.size).Shifted(from.column));
      }
      auto* const to = reinterpret_cast<float4*>(tile + row * Stride(from.size) + at);
      to[0] = {x[0], x[1], x[2], x[3]};
      to[1] = {x[4], x[5], x[6], x[7]};
    }
  }

  // Returns own · otherᵀ.
  static __device__ __forceinline__ Fragment<kOthers> Dots(const float* own, const float* other,
                                                           int head_size) {
    const int stride = Stride(head_size);
    Fragment<kOthers> dots;
    for (int at = 0; at < head_size; at += 4) {
      dots.ForEach([&](int block, int i, int half, int column) {
        const float4 a = *reinterpret_cast<const float4*>(own + dots.RowOf(half) * stride + at);
        const float4 b = *reinterpret_cast<const float4*>(other + column * stride + at);
        float& sum = dots.values[block][i];
        sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
      });
    }
    return dots;
  }

  // Adds weights · other to `sums`, for the columns of `other` from `first` on.
  static __device__ __forceinline__ void AddRows(const Fragment<kOthers>& weights,
                                                 const float* other, int head_size, int first,
                                                 Fragment<kOutputs>& sums) {
#pragma unroll
    for (int row = 0; row < kOthers; ++row) {
      const int holder = Lane() / kQuad * kQuad + row % 8 / 2;
      const float upper = __shfl_sync(kAllLanes, weights.values[row / 8][row % 2], holder);
      const float lower = __shfl_sync(kAllLanes, weights.values[row / 8][2 + row % 2], holder);
      const float* const x = other + row * Stride(head_size) + first + sums.FirstColumn();
#pragma unroll
      for (int block = 0; block < kOutputs / 8; ++block) {
        if (first + 8 * block >= head_size) break;
        const float2 pair = *reinterpret_cast<const float2*>(x + 8 * block);
        float(&sum)[4] = sums.values[block];
        sum[0] = fmaf(upper, pair.x, sum[0]);
        sum[1] = fmaf(upper, pair.y, sum[1]);
        sum[2] = fmaf(lower, pair.x, sum[2]);
        sum[3] = fmaf(lower, pair.y, sum[3]);
      }
    }
  }

  static __device__ __forceinline__ void StorePair(const Rows& to, int64_t row, int64_t column,
                                                   int room, float a, float b) {
    if (room > 0) to.Set(row, column, a);
    if (room > 1) to.Set(row, column + 1, b);
  }
};

// The products on tensor cores, for operands that SuitsTensorCores accepts and heads of at most
// kHead elements. AddRows rounds its weights to BF16.
template <int kHead>
struct TensorCoreMath {
  using Element = uint16_t;
  static constexpr int kOthers = kHead > 64 ? 32 : 64;  // The registers have room for no more.
  static constexpr int kOutputs = kHead;
  static constexpr int kStride = kHead + 8;

  static constexpr int Stride(int) { return kStride; }

  static __device__ __forceinline__ void Fill(uint16_t* tile, int rows, const HeadRows& from) {
    constexpr int kChunks = kHead / kChunk;
    for (int i = threadIdx.x; i < rows * kChunks; i += blockDim.x) {
      const int row = i / kChunks;
      const int at = i % kChunks * kChunk;
      const bool is_read = from.Has(row, at);
      StartSharedCopy(tile + row * kStride + at,
                      is_read ? from.matrix.At<uint16_t>(from.first_row + row, from.column + at)
                              : from.matrix.At<uint16_t>(0, 0),
                      is_read);
    }
  }

  static __device__ __forceinline__ Fragment<kOthers> Dots(const uint16_t* own,
                                                           const uint16_t* other, int) {
    const int lane = Lane();
    own += lane % 16 * kStride + lane / 16 * 8;
    other += (lane / 16 * 8 + lane % 8) * kStride + lane / 8 % 2 * 8;
    Fragment<kOthers> dots;
#pragma unroll
    for (int at = 0; at < kHead; at += 16) {
      const uint4 a = LoadMatrices<false>(own + at);
#pragma unroll
      for (int row = 0; row < kOthers; row += 16) {
        const uint4 b = LoadMatrices<false>(other + row * kStride + at);
        MultiplyMatrices(a, b.x, b.y, dots.values[row / 8]);
        MultiplyMatrices(a, b.z, b.w, dots.values[row / 8 + 1]);
      }
    }
    return dots;
  }

  static __device__ __forceinline__ void AddRows(const Fragment<kOthers>& weights,
                                                 const uint16_t* other, int, int,
                                                 Fragment<kOutputs>& sums) {
    other += Lane() % 16 * kStride + Lane() / 16 * 8;
#pragma unroll
    for (int row = 0; row < kOthers; row += 16) {
      const float(&left)[4] = weights.values[row / 8];
      const float(&right)[4] = weights.values[row / 8 + 1];
      const uint4 a = {PackBf16(left[0], left[1]), PackBf16(left[2], left[3]),
                       PackBf16(right[0], right[1]), PackBf16(right[2], right[3])};
#pragma unroll
      for (int at = 0; at < kHead; at += 16) {
        const uint4 b = LoadMatrices<true>(other + row * kStride + at);
        MultiplyMatrices(a, b.x, b.y, sums.values[at / 8]);
        MultiplyMatrices(a, b.z, b.w, sums.values[at / 8 + 1]);
      }
    }
  }

  static __device__ __forceinline__ void StorePair(const Rows& to, int64_t row, int64_t column,
                                                   int room, float a, float b) {
    if (room > 0) *reinterpret_cast<uint32_t*>(to.At<uint16_t>(row, column)) = PackBf16(a, b);
  }
};

}  // namespace shardkeep::cuda
