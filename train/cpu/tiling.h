// Divides the output of a matrix product among threads.
#pragma once

#include <cstdint>

#include "ckpt/base/bytes.h"

namespace shardkeep::train {

// A product's output, cut into tiles that threads compute with nothing shared. Each thread packs
// its own operands: packing them once for all threads would be 1% faster at best, and 10% slower at
// worst.
class Tiling {
 public:
  // The size of the output along one dimension, and the limits on a tile there.
  struct Side {
    int64_t count = 0;  // The number of rows or columns, which is positive.
    int64_t unit = 0;   // A tile's length is a multiple of this, except at the edge.
    int64_t most = 0;   // The longest tile, before it is rounded up to `unit`.
  };

  // Chooses the cut that `threads` threads finish soonest, given that each tile has to pack its
  // operands.
  Tiling(Side rows, Side columns, int64_t depth, int64_t threads);

  int64_t size() const { return CeilDiv(rows_, tile_rows_) * across(); }
  int64_t cost() const;  // Returns the cost of one tile, for ThreadPool::ForEach.
  Range Rows(int64_t tile) const;
  Range Columns(int64_t tile) const;

 private:
  int64_t across() const { return CeilDiv(columns_, tile_columns_); }

  int64_t rows_;
  int64_t columns_;
  int64_t depth_;
  int64_t tile_rows_ = 0;
  int64_t tile_columns_ = 0;
};

}  // namespace shardkeep::train
