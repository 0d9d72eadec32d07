// Checks that boxes cover a tensor exactly once.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "ckpt/model/box.h"

namespace shardkeep {

struct CoverageFlaw {
  Box region;
  // The indices of two boxes that overlap in `region`. It is empty for a gap.
  std::vector<size_t> boxes;
};

// Returns the first gap or overlap, or nothing if `boxes` cover `shape` exactly once. They must be
// non-empty and inside it. It takes O(n log n) time for grids and flat ranges.
std::optional<CoverageFlaw> FindCoverageFlaw(const Dims& shape, std::span<const Box> boxes);

}  // namespace shardkeep
