#include "train/device/memory.h"

namespace shardkeep::train {

Buffer::~Buffer() {
  if (pool_ != nullptr) pool_->spare_[size_bytes()].push_back(data);
}

Memory::~Memory() {
  for (const auto& [size_bytes, blocks] : spare_) {
    for (void* block : blocks) device_.Free(block, size_bytes);
  }
}

Buffer Memory::Take(DType dtype, int64_t rows, int64_t columns) {
  Matrix matrix = Matrix::Dense(nullptr, dtype, rows, columns);
  std::vector<void*>& spare = spare_[matrix.size_bytes()];
  if (spare.empty()) {
    matrix.data = device_.Allocate(matrix.size_bytes());
    size_bytes_ += matrix.size_bytes();
  } else {
    matrix.data = spare.back();
    spare.pop_back();
  }
  return {matrix, this};
}

Buffer Memory::Zeros(DType dtype, int64_t rows, int64_t columns) {
  Buffer buffer = Take(dtype, rows, columns);
  device_.ops().Zero(buffer);
  return buffer;
}

}  // namespace shardkeep::train
