#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ckpt/memory/buffer_pool.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

struct TypedPiece {
  DType dtype = DType::kF32;
  const Piece* piece = nullptr;
  bool is_snapshot = false;  // It serves as its own copy.
};

// Copies of pieces, in memory that serves again and again: faulting in new pages takes several
// times as long as the copy. Both methods throw Error (kIo) if the memory is not to be had.
class Snapshot {
 public:
  // Makes room for these pieces, and faults it in.
  void Reserve(std::span<const TypedPiece> pieces, int threads);

  // Returns the copies, which last until the next call.
  std::vector<Piece> Take(std::span<const TypedPiece> pieces, int threads);

  int64_t size_bytes() const { return buffer_.size(); }

 private:
  void Resize(int64_t size_bytes);

  AlignedBuffer buffer_;
};

}  // namespace shardkeep
