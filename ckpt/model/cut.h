// Describes how a tensor is divided between files.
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

  // If `is_grid` is true, `grid` has the cells' bounds in each dimension, from 0 to the extent. The
  // cells are then in row-major order, and each is one piece. Any other cut is a list of `regions`,
  // which is empty for an empty tensor.
  bool is_grid = false;
  std::vector<Runs> grid;
  std::vector<Region> regions;

  int64_t CellCount() const;
  int64_t PieceCount() const;

  using Visitor = std::function<void(int64_t cell, const Box& piece)>;

  // Calls `visit` with each piece that has an element in `within`, a box inside the tensor. The
  // pieces are given whole, and not clipped to `within`.
  void ForEachPiece(const Box& within, const Visitor& visit) const;

  friend auto operator<=>(const Cut&, const Cut&) = default;
};

}  // namespace shardkeep
