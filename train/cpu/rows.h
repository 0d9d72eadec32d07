// Rows of F32 or BF16 matrices as arrays of floats, so that each kernel exists for FP32 alone. F32
// is used where it lies; BF16 passes through a buffer that stays in the cache.
#pragma once

#include <cstdint>

#include "ckpt/base/bytes.h"
#include "train/cpu/kernels.h"
#include "train/cpu/memory.h"
#include "train/device/matrix.h"

namespace shardkeep::train {

template <typename T>
T* RowOf(const Matrix& x, int64_t row = 0) {
  return static_cast<T*>(x.data) + row * x.stride;
}

// Of F32 or BF16.
inline Matrix BlockOf(const Matrix& x, Range rows, Range columns) {
  const int64_t first = rows.begin * x.stride + columns.begin;
  return {static_cast<char*>(x.data) + first * (x.dtype == DType::kF32 ? 4 : 2), x.dtype,
          rows.size(), columns.size(), x.stride};
}

// The `index`th run of `size` in [0, count).
inline Range NthRun(int64_t index, int64_t size, int64_t count) {
  return Intersect({index * size, (index + 1) * size}, {0, count});
}

// Some columns of one row.
struct RowPiece {
  int64_t row = 0;
  Range columns;
};

// The next three take the buffer that they need from `scratch`.

// Null if `x` is absent. If it is changed, WriteBack must follow.
float* Read(const Kernels& kernels, const Matrix& x, RowPiece piece, Scratch& scratch);

// Room for new values, which WriteBack must follow.
float* Overwrite(const Matrix& x, RowPiece piece, Scratch& scratch);

// A whole vector.
inline float* Read(const Kernels& kernels, const Matrix& vector, Scratch& scratch) {
  return Read(kernels, vector, {0, {0, vector.columns}}, scratch);
}

// `values` may be anywhere.
void WriteBack(const Kernels& kernels, const float* values, const Matrix& x, RowPiece piece);

// Between a whole matrix and rows of floats that lie `stride` apart.
void ReadAll(const Kernels& kernels, const Matrix& x, float* to, int64_t stride);
void WriteAll(const Kernels& kernels, const float* from, int64_t stride, const Matrix& x);

}  // namespace shardkeep::train
