// Lays out a shard as an HDF5 file before any tensor is written. That layout is the shard's
// skeleton.
#pragma once

#include <cstddef>
#include <memory>
#include <set>
#include <span>

#include "ckpt/model/catalog.h"
#include "ckpt/native/format/hdf5_layout.h"

namespace shardkeep {

struct StoredPiece {
  size_t tensor = 0;         // The tensor's index in the catalog.
  const Box* box = nullptr;  // The box is borrowed, as from a BoxPool.

  friend bool operator<(const StoredPiece& a, const StoredPiece& b) {
    return a.tensor != b.tensor ? a.tensor < b.tensor : *a.box < *b.box;
  }
};

// Holds each distinct box once. Most tensors share their boxes with many others.
class BoxPool {
 public:
  // Returns a box that equals `box` and lasts as long as the pool.
  const Box* Keep(const Box& box) { return &*boxes_.insert(box).first; }

 private:
  std::set<Box> boxes_;
};

// Returns the skeleton of a shard, which has one dataset for each of `pieces`. They must be sorted.
// It borrows both arguments, and does not depend on the tensors' values, so it can serve many
// saves.
std::shared_ptr<const Hdf5Layout> BuildSkeleton(const Catalog& catalog,
                                                std::span<const StoredPiece> pieces);

}  // namespace shardkeep
