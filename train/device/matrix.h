// The view of device memory that all operations of the trainer take.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ckpt/model/dtype.h"

namespace shardkeep::train {

// A borrowed, row-major view of device memory, which the host must not read or write directly. A
// vector is a matrix of one row. A default-constructed Matrix means that an operand is absent.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  // The distance in elements from one row to the next.

  static Matrix Dense(void* data, DType dtype, int64_t rows, int64_t columns) {
    return {data, dtype, rows, columns, columns};
  }

  explicit operator bool() const { return data != nullptr; }
  int64_t size() const { return rows * columns; }
  int64_t size_bytes() const { return ByteCount(dtype, size()); }
  bool is_dense() const { return rows <= 1 || stride == columns; }

  Matrix Rows(int64_t first, int64_t count) const {
    return {At(first * stride), dtype, count, columns, stride};
  }
  Matrix Columns(int64_t first, int64_t count) const {
    return {At(first), dtype, rows, count, stride};
  }

 private:
  void* At(int64_t element) const {
    return data == nullptr ? nullptr : static_cast<std::byte*>(data) + ByteCount(dtype, element);
  }
};

}  // namespace shardkeep::train
