// Cuts a read of a transposed tensor into pieces that are cheap to read.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ckpt/model/tensor.h"

namespace shardkeep {

// Cuts `piece`, which must not be empty, into strips of columns with about `strip_elements` each.
// This is for a tensor that is stored transposed. Reading a few of its rows at a time would touch
// all of its stored data each time, while a strip of columns is a range of whole stored rows.
inline std::vector<Piece> ColumnStrips(const Piece& piece, DType dtype, int64_t strip_elements) {
  if (piece.box.shape.empty()) return {piece};
  std::vector<Piece> strips;
  const int64_t columns = piece.box.shape.back();
  const int64_t step =
      std::max<int64_t>(1, strip_elements / (ElementCount(piece.box.shape) / columns));
  for (int64_t column = 0; column < columns; column += step) {
    Box box = piece.box;
    box.offset.back() += column;
    box.shape.back() = std::min(step, columns - column);
    strips.push_back(SubPiece(piece, dtype, box));
  }
  return strips;
}

}  // namespace shardkeep
