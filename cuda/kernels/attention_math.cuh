// The two matrix products of tiled attention, each in FP32 and on tensor cores.
//
// A warp owns kWarpRows rows of one side, queries or keys, and meets kOthers rows of the other side
// at a time. Both sides are tiles in shared memory, with one token's head in each row, padded with
// zeros.
#pragma once

#include <cstdint>

#include "cuda/kernels/rows.cuh"

namespace shardkeep::cuda {

inline constexpr int kMostAttentionWarps = 4;
inline constexpr int kMostAttentionThreads = kMostAttentionWarps * kLanes;
inline constexpr int kQuad = 4;  // A quad is this many lanes, which share a row.

// A matrix of kRows x kColumns values in a warp's registers, laid out as the tensor cores leave
// them. In every 8 x 8 values, lane 4g + t has columns 2t and 2t + 1 of row g.
template <int kRows, int kColumns>
struct Fragment {
  static constexpr int kLaneRows = kRows / 8;
  static constexpr int kLaneColumns = kColumns / kQuad;

  float values[kRows / 16][kColumns / 8][4] = {};

  // These convert the numbers of this lane's rows and columns to those of the matrix.
  static __device__ __forceinline__ int RowOf(int row) { return Lane() / kQuad + 8 * row; }
  static __device__ __forceinline__ int ColumnOf(int i) { return Lane() % kQuad * 2 + StepOf(i); }

  // Returns ColumnOf(i) - ColumnOf(0), which is the same for all lanes.
  static constexpr int StepOf(int i) { return i / 2 * 8 + i % 2; }

  // These return value `i` in one of this lane's rows.
  __device__ __forceinline__ float& operator()(int row, int i) {
    return values[row / 2][i / 2][row % 2 * 2 + i % 2];
  }
  __device__ __forceinline__ float operator()(int row, int i) const {
    return values[row / 2][i / 2][row % 2 * 2 + i % 2];
  }

  // Calls body(row, i) for each of this lane's values.
  template <typename Body>
  static __device__ __forceinline__ void ForEach(Body body) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) body(row, i);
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
  using KeptWord = uint16_t;  // A query's dropout mask is drawn for this many keys at a time.
  using Own = const float*;
  static constexpr bool kUsesTensorCores = false;
  static constexpr int kLeastWarps = 1;
  static constexpr int kWarpRows = 16;
  static constexpr int kOthers = 16;
  static constexpr int kOutputs = 64;
  using Scores = Fragment<kWarpRows, kOthers>;
  using Sums = Fragment<kWarpRows, kOutputs>;

  static __device__ __forceinline__ int Threads() { return static_cast<int>(blockDim.x); }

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

  // Prepares a warp's own rows for Dots. They must have arrived in shared memory.
  static __device__ __forceinline__ Own OwnOf(const float* rows) { return rows; }

  // Returns own · otherᵀ.
  static __device__ __forceinline__ Scores Dots(Own own, const float* other, int head_size) {
    const int stride = Stride(head_size);
    Scores dots;
    for (int at = 0; at < head_size; at += 4) {
      dots.ForEach([&](int row, int i) {
        const float4 a = *reinterpret_cast<const float4*>(own + dots.RowOf(row) * stride + at);
        const float4 b = *reinterpret_cast<const float4*>(other + dots.ColumnOf(i) * stride + at);
        float& sum = dots(row, i);
        sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
      });
    }
    return dots;
  }

  // Adds weights · other to `sums`, for the columns of `other` from `first` on.
  static __device__ __forceinline__ void AddRows(const Scores& weights, const float* other,
                                                 int head_size, int first, Sums& sums) {
#pragma unroll
    for (int row = 0; row < kOthers; ++row) {
      const int holder = Lane() / kQuad * kQuad + row % 8 / 2;
      const float upper = __shfl_sync(kAllLanes, weights(0, row / 8 * 2 + row % 2), holder);
      const float lower = __shfl_sync(kAllLanes, weights(1, row / 8 * 2 + row % 2), holder);
      const float* const x = other + row * Stride(head_size) + first + sums.ColumnOf(0);
#pragma unroll
      for (int block = 0; block < kOutputs / 8; ++block) {
        if (first + 8 * block >= head_size) break;
        const float2 pair = *reinterpret_cast<const float2*>(x + 8 * block);
        float(&sum)[4] = sums.values[0][block];
        sum[0] = fmaf(upper, pair.x, sum[0]);
        sum[1] = fmaf(upper, pair.y, sum[1]);
        sum[2] = fmaf(lower, pair.x, sum[2]);
        sum[3] = fmaf(lower, pair.y, sum[3]);
      }
    }
  }

  // Returns this lane's part of the dot product of `size` elements of `a` and `b`, from `column` of
  // `row` on. The parts of a quad add up to the whole.
  static __device__ __forceinline__ float PartOfDot(const Rows& a, const Rows& b, int64_t row,
                                                    int64_t column, int size) {
    float sum = 0;
    ForChunksOfRow<kQuad>(row, size, [&](ChunkPlace at) {
      sum += SumOf(a.Load(at.Shifted(column)) * b.Load(at.Shifted(column)));
    });
    return sum;
  }

  static __device__ __forceinline__ void StorePair(const Rows& to, int64_t row, int64_t column,
                                                   int room, float a, float b) {
    if (room > 0) to.Set(row, column, a);
    if (room > 1) to.Set(row, column + 1, b);
  }
};

enum class OwnRowsIn : uint8_t { kRegisters, kSharedMemory };

// The products on tensor cores, for operands that SuitsTensorCores accepts and heads of at most
// kHead elements. AddRows rounds its weights to BF16.
template <int kHead, int kOwnRows, int kOtherRows, OwnRowsIn kOwnPlace>
struct TensorCoreMath {
  using Element = uint16_t;
  using KeptWord = uint32_t;
  static constexpr bool kUsesTensorCores = true;
  static constexpr int kLeastWarps = kMostAttentionWarps;
  static constexpr int kWarpRows = kOwnRows;
  static constexpr int kOthers = kOtherRows;
  static constexpr int kOutputs = kHead;
  static constexpr int kStride = kHead + 8;
  static constexpr int kBands = kWarpRows / 16;  // One product covers a band of 16 rows.
  using Scores = Fragment<kWarpRows, kOthers>;
  using Sums = Fragment<kWarpRows, kOutputs>;

  struct Own {
    const uint16_t* lane_row;
    uint4 matrices[kBands][kHead / 16];  // These are set only for OwnRowsIn::kRegisters.

    __device__ __forceinline__ uint4 Load(int band, int at) const {
      return LoadMatrices<false>(lane_row + 16 * band * kStride + at);
    }
  };

  static __device__ __forceinline__ int Threads() { return kMostAttentionThreads; }
  static constexpr int Stride(int) { return kStride; }

  // Copies consecutive rows of a head into tiles. A thread keeps to one chunk of the head, so that
  // each of its addresses is a constant step after the one before.
  class Reader {
   public:
    __device__ __forceinline__ explicit Reader(const HeadRows& from)
        : from_(from),
          next_(from.matrix.At<uint16_t>(from.first_row + first_row(),
                                         from.column + (at() < from.size ? at() : 0))) {}

    // Starts to copy the next `rows` rows. If kIsWhole is set, they must all exist and have no
    // mask. Otherwise this must be the first call.
    template <bool kIsWhole>
    __device__ __forceinline__ void Fill(uint16_t* tile, int rows) {
      tile += first_row() * kStride + at();
#pragma unroll
      for (int row = 0; row < rows; row += kRowsAtOnce) {
        const bool is_read = kIsWhole ? at() < from_.size : from_.Has(first_row() + row, at());
        StartSharedCopy<16>(tile + row * kStride,
                            kIsWhole || is_read ? next_ : from_.matrix.At<uint16_t>(0, 0), is_read);
        next_ = Opaque(next_ + kRowsAtOnce * from_.matrix.stride());
      }
    }

   private:
    static constexpr int kChunks = kHead / kChunk;
    static constexpr int kRowsAtOnce = kMostAttentionThreads / kChunks;

    static __device__ __forceinline__ int first_row() { return threadIdx.x / kChunks; }
    static __device__ __forceinline__ int at() { return threadIdx.x % kChunks * kChunk; }

    HeadRows from_;
    const uint16_t* next_;
  };

  static __device__ __forceinline__ void Fill(uint16_t* tile, int rows, const HeadRows& from) {
    Reader reader(from);
    if (from.count >= rows && from.mask == nullptr) {
      reader.template Fill<true>(tile, rows);
    } else {
      reader.template Fill<false>(tile, rows);
    }
  }

  static __device__ __forceinline__ Own OwnOf(const uint16_t* rows) {
    Own own = {rows + Lane() % 16 * kStride + Lane() / 16 * 8, {}};
    if constexpr (kOwnPlace == OwnRowsIn::kRegisters) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
#pragma unroll
        for (int at = 0; at < kHead; at += 16) own.matrices[band][at / 16] = own.Load(band, at);
      }
    }
    return own;
  }

  static __device__ __forceinline__ Scores Dots(const Own& own, const uint16_t* other, int) {
    const int lane = Lane();
    other += Opaque((lane / 16 * 8 + lane % 8) * kStride + lane / 8 % 2 * 8);
    Scores dots;
#pragma unroll
    for (int at = 0; at < kHead; at += 16) {
      uint4 a[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        a[band] =
            kOwnPlace == OwnRowsIn::kRegisters ? own.matrices[band][at / 16] : own.Load(band, at);
      }
#pragma unroll
      for (int row = 0; row < kOthers; row += 16) {
        Multiply(a, LoadMatrices<false>(other + row * kStride + at), row, dots);
      }
    }
    return dots;
  }

  static __device__ __forceinline__ void AddRows(const Scores& weights, const uint16_t* other, int,
                                                 int, Sums& sums) {
    other += Lane() % 16 * kStride + Lane() / 16 * 8;
#pragma unroll
    for (int row = 0; row < kOthers; row += 16) {
      uint4 a[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const float(&left)[4] = weights.values[band][row / 8];
        const float(&right)[4] = weights.values[band][row / 8 + 1];
        a[band] = {PackBf16(left[0], left[1]), PackBf16(left[2], left[3]),
                   PackBf16(right[0], right[1]), PackBf16(right[2], right[3])};
      }
#pragma unroll
      for (int at = 0; at < kHead; at += 16) {
        Multiply(a, LoadMatrices<true>(other + row * kStride + at), at, sums);
      }
    }
  }

  static __device__ __forceinline__ float PartOfDot(const Rows& a, const Rows& b, int64_t row,
                                                    int64_t column, int size) {
    float sum = 0;
#pragma unroll
    for (int first = 0; first < kHead; first += kQuad * kChunk) {
      // No branch guards the loads, so that all of them are in flight together.
      const int at = first + Lane() % kQuad * kChunk;
      const int64_t from = column + (at < size ? at : 0);
      const float part =
          SumOf(WidenChunk(*reinterpret_cast<const uint4*>(a.At<uint16_t>(row, from))) *
                WidenChunk(*reinterpret_cast<const uint4*>(b.At<uint16_t>(row, from))));
      sum += at < size ? part : 0;
    }
    return sum;
  }

  static __device__ __forceinline__ void StorePair(const Rows& to, int64_t row, int64_t column,
                                                   int room, float a, float b) {
    if (room > 0) *reinterpret_cast<uint32_t*>(to.At<uint16_t>(row, column)) = PackBf16(a, b);
  }

 private:
  static __device__ __forceinline__ Chunk WidenChunk(uint4 x) {
    return {{LowBf16(x.x), HighBf16(x.x), LowBf16(x.y), HighBf16(x.y), LowBf16(x.z), HighBf16(x.z),
             LowBf16(x.w), HighBf16(x.w)}};
  }

  // Adds a · b to the 16 columns of `sums` from `column` on.
  template <int kColumns>
  static __device__ __forceinline__ void Multiply(const uint4 (&a)[kBands], uint4 b, int column,
                                                  Fragment<kWarpRows, kColumns>& sums) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      MultiplyMatrices(a[band], b.x, b.y, sums.values[band][column / 8]);
      MultiplyMatrices(a[band], b.z, b.w, sums.values[band][column / 8 + 1]);
    }
  }
};

}  // namespace shardkeep::cuda
