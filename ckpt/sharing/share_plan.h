// Decides which rank reads the stored bytes that several ranks need. Nothing here does I/O or talks
// to other ranks: each works out its own part from the same Demand.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "ckpt/model/source.h"
#include "ckpt/sharing/demand.h"

namespace shardkeep {

// The parts of a tile that the ranks want add up to about this much at most.
inline constexpr int64_t kSharedTileBytes = 4 * kMiB;

// A box inside one stored piece, which this rank reads for all who want some of it.
struct SharedTile {
  size_t tensor = 0;
  Box box;
  size_t file = 0;                   // The piece's index in `Contents::files`, if that is known.
  const Share* pattern = nullptr;    // The first of the tensor's shares in the Demand.
  std::span<const uint32_t> shares;  // The numbers of those shares that overlap the tile.
};

// How one Want is met.
struct Supply {
  // The number of the want's share in its tensor's pattern. It counts only with `shared_bytes`.
  uint32_t share = 0;
  // The stored bytes that come from tiles, this rank's own included.
  int64_t shared_bytes = 0;
  // With `shared_bytes`, the remaining parts of the want. The rank reads them by itself.
  std::vector<Box> rest;
};

struct SharePlan {
  std::vector<SharedTile> tiles;                  // The tiles that this rank reads, file by file.
  std::vector<Supply> supplies;                   // One for each Want.
  std::deque<std::vector<uint32_t>> share_lists;  // The memory of the tiles' `shares`.
};

// Returns the part of `rank`, which has these `wants`. The result borrows `demand`.
//
// A stored piece is shared if several ranks want some of it, unless they want disjoint parts that
// are cheap to read alone. Each of its tiles has one reader, which is a rank that wants some of the
// tile. A small file goes to one reader, so that few ranks open it, and a large one is dealt out to
// a share of the ranks that fits its size.
SharePlan PlanShares(const Source& source, const Demand& demand, std::span<const Want> wants,
                     int rank, int rank_count);

}  // namespace shardkeep
