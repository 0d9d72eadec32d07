// Finds a compact description of the boxes into which ranks have divided a tensor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ckpt/model/cut.h"
#include "ckpt/plan/box_lists.h"

namespace shardkeep {

// Returns the grid whose cells are `boxes` in this order, if there is one. The boxes then cover
// `shape` exactly once. It takes linear time.
std::optional<Cut> AsGrid(const Dims& shape, std::span<const FlatBox> boxes);

struct BuiltCut {
  Cut cut;
  // Each cell has an entry, which is the index of its first piece among the given boxes.
  std::vector<size_t> first_box;
  std::vector<int64_t> elements;  // The number of elements of each cell.
};

// Finds a compact Cut whose pieces are exactly `boxes`, which cover `shape` exactly once: a grid if
// they form one, else flat ranges of column strips, else the boxes one by one. Only boxes with
// equal `labels` share a cell.
BuiltCut BuildCut(const Dims& shape, std::span<const Box> boxes, std::span<const size_t> labels);

}  // namespace shardkeep
