#include "train/device/memory.h"

#include <stdexcept>

namespace shardkeep::train {

Buffer::~Buffer() {
  if (pool_ != nullptr) pool_->spare_[block_bytes_].push_back(data);
}

Memory::~Memory() { FreeSpare(); }

void Memory::FreeSpare() {
  for (auto& [size_bytes, blocks] : spare_) {
    for (void* block : blocks) device_.Free(block, size_bytes);
    size_bytes_ -= size_bytes * std::ssize(blocks);
    blocks.clear();
  }
}

Buffer Memory::Take(DType dtype, Extent rows, int64_t columns) {
  if (rows.rows > rows.capacity) throw std::logic_error("a buffer has more rows than its capacity");
  Matrix matrix = Matrix::Dense(nullptr, dtype, rows.rows, columns);
  const int64_t block_bytes = ByteCount(dtype, rows.capacity * columns);
  std::vector<void*>& spare = spare_[block_bytes];
  if (spare.empty()) {
    matrix.data = device_.Allocate(block_bytes);
    size_bytes_ += block_bytes;
  } else {
    matrix.data = spare.back();
    spare.pop_back();
  }
  return {matrix, rows.capacity, this, block_bytes};
}

Buffer Memory::Zeros(DType dtype, int64_t rows, int64_t columns) {
  Buffer buffer = Take(dtype, rows, columns);
  device_.ops().Zero(buffer);
  return buffer;
}

Buffer Memory::ZerosLike(const Buffer& x) {
  Buffer buffer = TakeLike(x);
  device_.ops().Zero(buffer);
  return buffer;
}

}  // namespace shardkeep::train
