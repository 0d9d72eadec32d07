#include "train/cpu/tiling.h"

#include <algorithm>
#include <limits>

#include "train/cpu/rows.h"

namespace shardkeep::train {
namespace {

// Packing an element takes about as long as this many multiplications.
constexpr int64_t kPackingCost = 16;
// Fewer multiplications than this are not worth a thread of their own.
constexpr int64_t kLeastPerThread = int64_t{1} << 19;

}  // namespace

Tiling::Tiling(Side rows, Side columns, int64_t depth, int64_t threads)
    : rows_(rows.count), columns_(columns.count), depth_(depth) {
  threads = std::clamp<int64_t>(rows_ * columns_ * depth / kLeastPerThread, 1, threads);
  const int64_t least_down = CeilDiv(rows.count, rows.most);
  const int64_t least_across = CeilDiv(columns.count, columns.most);
  int64_t best_time = std::numeric_limits<int64_t>::max();
  for (int64_t down = least_down; down < least_down + threads; ++down) {
    const int64_t across = RoundUp(down * least_across, threads) / down;
    const int64_t height = RoundUp(CeilDiv(rows.count, down), rows.unit);
    const int64_t width = RoundUp(CeilDiv(columns.count, across), columns.unit);
    const int64_t rounds = CeilDiv(CeilDiv(rows_, height) * CeilDiv(columns_, width), threads);
    const int64_t time = rounds * (height * width + kPackingCost * (height + width));
    if (time >= best_time) continue;
    best_time = time;
    tile_rows_ = height;
    tile_columns_ = width;
  }
}

int64_t Tiling::cost() const { return tile_rows_ * tile_columns_ * depth_ / kPackingCost; }

Range Tiling::Rows(int64_t tile) const { return NthRun(tile / across(), tile_rows_, rows_); }

Range Tiling::Columns(int64_t tile) const {
  return NthRun(tile % across(), tile_columns_, columns_);
}

}  // namespace shardkeep::train
