#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ckpt/model/cut.h"
#include "ckpt/plan/box_lists.h"

namespace shardkeep {

// The grid whose cells are `boxes` in this order, if there is one. They then cover `shape` exactly
// once. Takes linear time.
std::optional<Cut> AsGrid(const Dims& shape, std::span<const FlatBox> boxes);

struct BuiltCut {
  Cut cut;
  std::vector<size_t> first_box;  // Per cell: the index of its first piece among the given boxes.
  std::vector<int64_t> elements;  // Per cell.
};

// Finds a compact Cut whose pieces are exactly `boxes`, which cover `shape` exactly once: a grid if
// they form one, else flat ranges of column strips, else the boxes one by one. Only boxes with
// equal `labels` share a cell.
BuiltCut BuildCut(const Dims& shape, std::span<const Box> boxes, std::span<const size_t> labels);

}  // namespace shardkeep
