#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "ckpt/model/tensor.h"

namespace shardkeep {

// What is staged a few rows at a time would each time touch all of a tensor that is stored
// transposed. So that is asked for in strips of columns, which are whole rows where it is stored.
// `piece` is not empty, and the strips have about `strip_elements`.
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
