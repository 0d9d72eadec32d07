// Presents rows of F32 or BF16 matrices as arrays of floats, so that each kernel is needed only for
// FP32. An F32 row is used where it lies, and a BF16 row passes through a buffer that stays in the
// cache.
#pragma once

#include <cstdint>

#include "ckpt/base/bytes.h"
#include "train/cpu/kernels.h"
#include "train/cpu/memory.h"
#include "train/device/matrix.h"

namespace shardkeep::train {

// Returns a pointer to the first element of a row of `x`, whose elements have type T.
template <typename T>
T* RowOf(const Matrix& x, int64_t row = 0) {
  return static_cast<T*>(x.data) + row * x.stride;
}

// Returns a view of the given `rows` and `columns` of an F32 or BF16 matrix.
inline Matrix BlockOf(const Matrix& x, Range rows, Range columns) {
  const int64_t first = rows.begin * x.stride + columns.begin;
  return {static_cast<char*>(x.data) + first * (x.dtype == DType::kF32 ? 4 : 2), x.dtype,
          rows.size(), columns.size(), x.stride};
}

// Cuts [0, count) into ranges of `size` elements, and returns range number `index`. The last range
// may be shorter.
inline Range NthRun(int64_t index, int64_t size, int64_t count) {
  return Intersect({index * size, (index + 1) * size}, {0, count});
}

// A range of columns in one row of a matrix.
struct RowPiece {
  int64_t row = 0;
  Range columns;
};

// Returns `piece` of `x` as floats, or null if `x` is absent. A BF16 piece is widened into a buffer
// from `scratch`, so a caller that changes the values must then call WriteBack.
float* Read(const Kernels& kernels, const Matrix& x, RowPiece piece, Scratch& scratch);

// Returns an array for the new values of `piece` of `x`, which comes from `scratch` if `x` is BF16.
// The caller fills it, and then calls WriteBack.
float* Overwrite(const Matrix& x, RowPiece piece, Scratch& scratch);

// Returns the whole of `vector` as floats, or null if it is absent. A BF16 vector is widened into a
// buffer from `scratch`.
inline float* Read(const Kernels& kernels, const Matrix& vector, Scratch& scratch) {
  return Read(kernels, vector, {0, {0, vector.columns}}, scratch);
}

// Stores `values` in `piece` of `x`, rounding them if `x` is BF16. `values` need not come from Read
// or Overwrite.
void WriteBack(const Kernels& kernels, const float* values, const Matrix& x, RowPiece piece);

// These copy the whole matrix `x` to or from rows of floats that lie `stride` elements apart.
void ReadAll(const Kernels& kernels, const Matrix& x, float* to, int64_t stride);
void WriteAll(const Kernels& kernels, const float* from, int64_t stride, const Matrix& x);

}  // namespace shardkeep::train
