#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ckpt/model/cut.h"

namespace shardkeep {

struct BuiltCut {
  Cut cut;
  std::vector<size_t> first_box;  // Per cell: the index of its first piece among the given boxes.
};

// Finds a compact Cut whose pieces are exactly `boxes`, which cover `shape` exactly once: a grid if
// they form one, else flat ranges of column strips, else the boxes one by one. Only boxes with
// equal `labels` share a cell.
BuiltCut BuildCut(const Dims& shape, std::span<const Box> boxes, std::span<const size_t> labels);

}  // namespace shardkeep
