#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ckpt/model/catalog.h"
#include "ckpt/native/format/sparse_image.h"

namespace shardkeep {

struct StoredPiece {
  size_t tensor = 0;  // Its place in the catalog.
  Box box;

  friend auto operator<=>(const StoredPiece&, const StoredPiece&) = default;
};

// The HDF5 file of a shard, with holes where the payload goes.
struct Skeleton {
  SparseImage image;
  std::vector<int64_t> offsets;  // Of each piece.
};

// `pieces` are sorted. The result depends on nothing else, so it can serve many saves.
Skeleton BuildSkeleton(const Catalog& catalog, std::span<const StoredPiece> pieces);

}  // namespace shardkeep
