#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "ckpt/model/box.h"

namespace shardkeep {

struct CoverageFlaw {
  Box region;
  std::vector<size_t> boxes;  // None for a gap; for an overlap, the indices of two that share it.
};

// Finds the first gap or overlap, if `boxes` do not cover `shape` exactly once. They must be
// non-empty and inside it. Takes O(n log n) for grids and flat ranges.
std::optional<CoverageFlaw> FindCoverageFlaw(const Dims& shape, std::span<const Box> boxes);

}  // namespace shardkeep
