#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ckpt/model/box.h"
#include "ckpt/model/runs.h"

namespace shardkeep {

// How a tensor is divided for storage. It consists of numbered cells, each stored in one file, and
// a cell consists of pieces, each a box that is stored row-major.
struct Cut {
  // A box whose row-major elements are divided at `bounds`, which run from 0 to its element count.
  // Each range is a cell, whose pieces are given by FlatRangeBoxes.
  struct Region {
    Box box;
    Runs bounds;

    friend auto operator<=>(const Region&, const Region&) = default;
  };

  // A grid has bounds from 0 to the extent in each dimension, and cells of one piece in row-major
  // order. Any other cut is a list of regions; that of an empty tensor has none.
  bool is_grid = false;
  std::vector<Runs> grid;
  std::vector<Region> regions;

  int64_t CellCount() const;
  int64_t PieceCount() const;

  using Visitor = std::function<void(int64_t cell, const Box& piece)>;

  // Visits, whole, each piece that has an element in `within`, a box inside the tensor.
  void ForEachPiece(const Box& within, const Visitor& visit) const;

  friend auto operator<=>(const Cut&, const Cut&) = default;
};

}  // namespace shardkeep
