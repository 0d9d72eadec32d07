#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "train/device/device.h"
#include "train/device/matrix.h"

namespace shardkeep::train {

class Memory;

// A dense Matrix that gives its memory back to the pool when it goes. The compute stream runs in
// order, so that is safe with work still queued there, but not with a collective outstanding.
class Buffer : public Matrix {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept { Swap(other); }
  Buffer& operator=(Buffer other) noexcept {
    Swap(other);
    return *this;
  }
  ~Buffer();

  // One that owns nothing.
  static Buffer Borrow(const Matrix& matrix) { return {matrix, nullptr}; }

 private:
  friend class Memory;
  Buffer(const Matrix& matrix, Memory* pool) : Matrix(matrix), pool_(pool) {}

  void Swap(Buffer& other) noexcept {
    std::swap<Matrix>(*this, other);
    std::swap(pool_, other.pool_);
  }

  Memory* pool_ = nullptr;
};

// A device's memory, kept for reuse until the pool goes. Steps ask for the same sizes again and
// again, so only the first one allocates.
class Memory {
 public:
  explicit Memory(Device& device) : device_(device) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  // Its contents are unspecified.
  Buffer Take(DType dtype, int64_t rows, int64_t columns);
  Buffer TakeLike(const Matrix& x) { return Take(x.dtype, x.rows, x.columns); }
  Buffer Zeros(DType dtype, int64_t rows, int64_t columns);

  // `values` are of `dtype`, in rows of `columns`, or else in one.
  template <typename T>
  Buffer Upload(DType dtype, const std::vector<T>& values, int64_t columns = 0) {
    const int64_t size = std::ssize(values);
    Buffer buffer = columns > 0 ? Take(dtype, size / columns, columns) : Take(dtype, 1, size);
    device_.Upload(values.data(), buffer);
    return buffer;
  }

  // All that has been allocated, in use or not.
  int64_t size_bytes() const { return size_bytes_; }

 private:
  friend class Buffer;

  Device& device_;
  std::map<int64_t, std::vector<void*>> spare_;  // By size.
  int64_t size_bytes_ = 0;
};

}  // namespace shardkeep::train
