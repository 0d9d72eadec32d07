// Lays out a shard as an HDF5 file before any tensor is written. That layout is the shard's
// skeleton.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ckpt/model/catalog.h"
#include "ckpt/native/format/sparse_image.h"

namespace shardkeep {

struct StoredPiece {
  size_t tensor = 0;  // The tensor's index in the catalog.
  Box box;

  friend auto operator<=>(const StoredPiece&, const StoredPiece&) = default;
};

// The HDF5 file of a shard, with holes where the payload goes.
struct Skeleton {
  SparseImage image;
  std::vector<int64_t> offsets;  // The offset of each piece in the file.
};

// Returns the skeleton of a shard that holds `pieces`, which must be sorted. It does not depend on
// the tensors' values, so it can serve many saves.
Skeleton BuildSkeleton(const Catalog& catalog, std::span<const StoredPiece> pieces);

}  // namespace shardkeep
