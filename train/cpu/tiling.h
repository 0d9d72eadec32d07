#pragma once

#include <cstdint>

#include "ckpt/base/bytes.h"

namespace shardkeep::train {

// A product's output, cut into tiles that threads compute with nothing shared. Packing an operand
// once for all of them would be 1% faster at best, and 10% slower at worst.
class Tiling {
 public:
  // For one direction.
  struct Side {
    int64_t count = 0;  // Positive.
    int64_t unit = 0;   // A tile is whole units,
    int64_t most = 0;   // and no longer than this, rounded up to them.
  };

  // The cut that `threads` finish soonest, given that each tile has to pack its operands.
  Tiling(Side rows, Side columns, int64_t depth, int64_t threads);

  int64_t size() const { return CeilDiv(rows_, tile_rows_) * across(); }
  int64_t cost() const;  // Of a tile, for Team::ForEach.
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
