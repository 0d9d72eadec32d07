// A pool of device memory, and the buffers that are taken from it.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "train/device/device.h"
#include "train/device/matrix.h"

namespace shardkeep::train {

class Memory;

// A number of `rows` that varies between batches, and the `capacity` that it must not exceed.
// Memory is taken for the capacity, so that all batches can reuse the same blocks.
struct Extent {
  int64_t rows = 0;
  int64_t capacity = 0;

  Extent operator+(Extent other) const { return {rows + other.rows, capacity + other.capacity}; }
  Extent operator-(Extent other) const { return {rows - other.rows, capacity - other.capacity}; }
  Extent operator*(int64_t factor) const { return {rows * factor, capacity * factor}; }
  Extent operator/(int64_t divisor) const { return {rows / divisor, capacity / divisor}; }
};

// A dense Matrix that returns its memory to the pool when it is destroyed. That is safe while work
// on it is still queued, since the compute stream runs in order, but not while a collective is
// using it.
class Buffer : public Matrix {
 public:
  Buffer() = default;
  Buffer(Buffer&& other) noexcept { Swap(other); }
  Buffer& operator=(Buffer other) noexcept {
    Swap(other);
    return *this;
  }
  ~Buffer();

  // These return a Buffer that refers to the given memory and does not own it.
  static Buffer Borrow(const Matrix& matrix) { return {matrix, matrix.rows, nullptr, 0}; }
  static Buffer Borrow(const Buffer& owner) { return {owner, owner.capacity_rows_, nullptr, 0}; }

  Extent extent() const { return {rows, capacity_rows_}; }

 private:
  friend class Memory;
  Buffer(const Matrix& matrix, int64_t capacity_rows, Memory* pool, int64_t block_bytes)
      : Matrix(matrix), capacity_rows_(capacity_rows), pool_(pool), block_bytes_(block_bytes) {}

  void Swap(Buffer& other) noexcept {
    std::swap<Matrix>(*this, other);
    std::swap(capacity_rows_, other.capacity_rows_);
    std::swap(pool_, other.pool_);
    std::swap(block_bytes_, other.block_bytes_);
  }

  int64_t capacity_rows_ = 0;
  Memory* pool_ = nullptr;
  int64_t block_bytes_ = 0;
};

// A pool of a device's memory, which keeps returned blocks for reuse until FreeSpare or the
// destructor frees them. Training steps ask for the same sizes again and again, so most steps after
// the first allocate nothing.
class Memory {
 public:
  explicit Memory(Device& device) : device_(device) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  // Take and TakeLike return a buffer whose contents are unspecified.
  Buffer Take(DType dtype, Extent rows, int64_t columns);
  Buffer Take(DType dtype, int64_t rows, int64_t columns) {
    return Take(dtype, Extent{rows, rows}, columns);
  }
  Buffer TakeLike(const Buffer& x) { return Take(x.dtype, x.extent(), x.columns); }
  Buffer Zeros(DType dtype, int64_t rows, int64_t columns);
  Buffer ZerosLike(const Buffer& x);

  // Returns a buffer with a copy of `values`, which have the given `dtype`. It has rows of
  // `columns` elements, or one row if `columns` is 0.
  template <typename T>
  Buffer Upload(DType dtype, const std::vector<T>& values, int64_t columns = 0) {
    const int64_t size = std::ssize(values);
    Buffer buffer = columns > 0 ? Take(dtype, size / columns, columns) : Take(dtype, 1, size);
    device_.Upload(values.data(), buffer);
    return buffer;
  }

  // Returns a vector with a copy of `values`, in a block that is large enough for `capacity`
  // elements.
  template <typename T>
  Buffer UploadVarying(DType dtype, const std::vector<T>& values, int64_t capacity) {
    Buffer buffer = Take(dtype, 1, capacity);
    buffer.columns = buffer.stride = std::ssize(values);
    device_.Upload(values.data(), buffer);
    return buffer;
  }

  // Frees the blocks that are not in use. Call it when the sizes in use have changed for good. It
  // may wait for the device.
  void FreeSpare();

  // Returns the bytes that the pool holds on the device, whether they are in use or not.
  int64_t size_bytes() const { return size_bytes_; }

 private:
  friend class Buffer;

  Device& device_;
  std::map<int64_t, std::vector<void*>> spare_;  // The blocks that are not in use, by their size.
  int64_t size_bytes_ = 0;
};

}  // namespace shardkeep::train
