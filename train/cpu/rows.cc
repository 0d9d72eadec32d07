#include "train/cpu/rows.h"

#include <cstring>

namespace shardkeep::train {

float* Overwrite(const Matrix& x, RowPiece piece, Scratch& scratch) {
  return x.dtype == DType::kF32 ? RowOf<float>(x, piece.row) + piece.columns.begin
                                : scratch.Take(piece.columns.size());
}

float* Read(const Kernels& kernels, const Matrix& x, RowPiece piece, Scratch& scratch) {
  if (!x) return nullptr;
  float* values = Overwrite(x, piece, scratch);
  if (x.dtype == DType::kBF16) {
    kernels.widen(RowOf<uint16_t>(x, piece.row) + piece.columns.begin, piece.columns.size(),
                  values);
  }
  return values;
}

void WriteBack(const Kernels& kernels, const float* values, const Matrix& x, RowPiece piece) {
  const auto [row, columns] = piece;
  if (x.dtype == DType::kBF16) {
    kernels.narrow(values, columns.size(), RowOf<uint16_t>(x, row) + columns.begin);
  } else if (float* to = RowOf<float>(x, row) + columns.begin; to != values) {
    std::memcpy(to, values, columns.size() * sizeof(float));
  }
}

void ReadAll(const Kernels& kernels, const Matrix& x, float* to, int64_t stride) {
  for (int64_t row = 0; row < x.rows; ++row) {
    if (x.dtype == DType::kBF16) {
      kernels.widen(RowOf<uint16_t>(x, row), x.columns, to + row * stride);
    } else {
      std::memcpy(to + row * stride, RowOf<float>(x, row), x.columns * sizeof(float));
    }
  }
}

void WriteAll(const Kernels& kernels, const float* from, int64_t stride, const Matrix& x) {
  for (int64_t row = 0; row < x.rows; ++row) {
    WriteBack(kernels, from + row * stride, x, {row, {0, x.columns}});
  }
}

}  // namespace shardkeep::train
