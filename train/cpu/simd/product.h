// The inner loop of the matrix product, and the packing and transposing of its operands.
#pragma once

#include <cstdint>

#include "train/cpu/kernels.h"
#include "train/cpu/simd/vector.h"

namespace shardkeep::train::SHARDKEEP_ISA {

// A panel is two vectors wide, so that a strip's sums, two vectors of b and one element of a take
// 15 of the 16 registers.
inline constexpr int64_t kPanelColumns = 2 * kLanes;

// Writes out = start + sums for the last `columns` of a row, which are fewer than a panel. `start`
// may be null.
[[gnu::noinline]] inline void FinishEdge(const float* sums, const float* start, int64_t columns,
                                         float* out) {
  for (int64_t i = 0; i < columns; ++i) out[i] = start != nullptr ? start[i] + sums[i] : sums[i];
}

template <int kRows>
void MultiplyStrip(const BlockProduct& product, int64_t first_row) {
  const BlockProduct p = product;
  const char* ahead = reinterpret_cast<const char*>(p.upcoming != nullptr ? p.upcoming : p.a);
  const int64_t ahead_step = p.upcoming_step_bytes;
  for (int64_t column = 0; column < p.columns; column += kPanelColumns) {
    const float* a = p.a + first_row * p.a_row_stride;
    const float* b = p.b + column / kPanelColumns * p.b_panel_stride;
    float* out = p.out + first_row * p.out_stride + column;
    Floats sums[kRows][2];
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      sums[i][0] = sums[i][1] = Floats{};
      __builtin_prefetch(out + i * p.out_stride + kPanelColumns - 1);
    }
    for (int64_t k = p.depth; k > 0; --k, a += p.a_depth_stride, b += p.b_depth_stride) {
      __builtin_prefetch(ahead, 0, 2);
      ahead += ahead_step;
      const Floats left = Load(b);
      const Floats right = Load(b + kLanes);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        const Floats factor = Splat(a[i * p.a_row_stride]);
        sums[i][0] = MulAdd(factor, left, sums[i][0]);
        sums[i][1] = MulAdd(factor, right, sums[i][1]);
      }
    }
    const float* start =
        p.start != nullptr ? p.start + first_row * p.start_stride + column : nullptr;
    if (column + kPanelColumns <= p.columns) {
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        if (start != nullptr) {
          sums[i][0] += Load(start + i * p.start_stride);
          sums[i][1] += Load(start + i * p.start_stride + kLanes);
        }
        Store(sums[i][0], out + i * p.out_stride);
        Store(sums[i][1], out + i * p.out_stride + kLanes);
      }
      continue;
    }
    float edge[kRows][kPanelColumns];
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      Store(sums[i][0], edge[i]);
      Store(sums[i][1], edge[i] + kLanes);
    }
    for (int i = 0; i < kRows; ++i) {
      FinishEdge(edge[i], start != nullptr ? start + i * p.start_stride : nullptr,
                 p.columns - column, out + i * p.out_stride);
    }
  }
}

inline void Multiply(const BlockProduct& product) {
  int64_t row = 0;
  for (; row + kStripRows <= product.rows; row += kStripRows) {
    MultiplyStrip<kStripRows>(product, row);
  }
  if (row + 4 <= product.rows) {
    MultiplyStrip<4>(product, row);
    row += 4;
  }
  if (row + 2 <= product.rows) {
    MultiplyStrip<2>(product, row);
    row += 2;
  }
  if (row < product.rows) MultiplyStrip<1>(product, row);
}

inline float Widened(float x) { return x; }
inline float Widened(uint16_t bf16) { return __builtin_bit_cast(float, uint32_t{bf16} << 16); }

template <int64_t kWidth, typename T>
void PackPanels(const Matrix& from, float* to) {
  // Panels lie a multiple of 4 KiB apart, and so compete for one set of the cache. Packing this
  // many rows at once gives each panel whole cache lines.
  constexpr int64_t kRowsAtOnce = 8;
  constexpr int64_t kLoaded = (kWidth + kLanes - 1) / kLanes * kLanes;
  const auto [data, dtype, rows, columns, stride] = from;
  for (int64_t first_row = 0; first_row < rows; first_row += kRowsAtOnce) {
    const int64_t count = Least(kRowsAtOnce, rows - first_row);
    const int64_t ahead = first_row + 2 * kRowsAtOnce <= rows ? kRowsAtOnce * stride : 0;
    for (int64_t column = 0; column < columns; column += kWidth) {
      const T* in = static_cast<const T*>(data) + first_row * stride + column;
      float* out = to + column * rows + first_row * kWidth;
      if (column + kLoaded <= columns) {
        for (int64_t row = 0; row < count; ++row) {
          __builtin_prefetch(in + row * stride + ahead);
#pragma GCC unroll 2
          for (int64_t i = 0; i < kWidth; i += kLanes) {
            Store(Load(in + row * stride + i), out + row * kWidth + i, Least(kLanes, kWidth - i));
          }
        }
        continue;
      }
      for (int64_t row = 0; row < count; ++row) {
        for (int64_t i = 0; i < kWidth; ++i) {
          out[row * kWidth + i] = column + i < columns ? Widened(in[row * stride + i]) : 0;
        }
      }
    }
  }
}

inline void Pack(const Matrix& from, int64_t width, float* to) {
  const bool bf16 = from.dtype == DType::kBF16;
  if (width == kStripRows) {
    (bf16 ? PackPanels<kStripRows, uint16_t> : PackPanels<kStripRows, float>)(from, to);
  } else {
    (bf16 ? PackPanels<kPanelColumns, uint16_t> : PackPanels<kPanelColumns, float>)(from, to);
  }
}

template <typename T>
void TransposeFrom(const Matrix& from, float* to, int64_t to_stride) {
  const auto [data, dtype, rows, columns, stride] = from;
  for (int64_t row = 0; row < rows; row += kLanes) {
    const T* in = static_cast<const T*>(data) + row * stride;
    const int64_t ahead = row + 2 * kLanes <= rows ? kLanes * stride : 0;
    int64_t column = 0;
    for (; row + kLanes <= rows && column + kLanes <= columns; column += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 8
      for (int i = 0; i < kLanes; ++i) {
        square[i] = Load(in + i * stride + column);
        __builtin_prefetch(in + i * stride + column + ahead);
      }
      Transpose(square);
#pragma GCC unroll 8
      for (int i = 0; i < kLanes; ++i) Store(square[i], to + (column + i) * to_stride + row);
    }
    for (; column < columns; ++column) {
      for (int64_t i = 0; i < Least(kLanes, rows - row); ++i) {
        to[column * to_stride + row + i] = Widened(in[i * stride + column]);
      }
    }
  }
}

inline void TransposeMatrix(const Matrix& from, float* to, int64_t to_stride) {
  (from.dtype == DType::kBF16 ? TransposeFrom<uint16_t> : TransposeFrom<float>)(from, to,
                                                                                to_stride);
}

}  // namespace shardkeep::train::SHARDKEEP_ISA
