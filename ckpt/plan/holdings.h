// Works out which ranks hold each part of one tensor.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ckpt/model/cut.h"
#include "ckpt/model/tensor.h"
#include "ckpt/plan/box_lists.h"

namespace shardkeep {

struct OfferedBox {
  FlatBox box;
  int rank = 0;
};

// A tensor's cut, and the ranks that hold each of its cells.
struct Holdings {
  struct Cell {
    int64_t elements = 0;
    // The ranks that hold the cell, in ascending order. More than one means replicas.
    std::span<const int> ranks;
  };

  Holdings() = default;
  Holdings(Holdings&&) = default;
  Holdings& operator=(Holdings&&) = default;

  std::shared_ptr<const Cut> cut;
  std::vector<Cell> cells;
  std::vector<int> ranks;  // The storage that the cells' `ranks` point into.
};

// Returns which ranks hold which cell of `tensor`, given the boxes that they offer. Equal boxes
// from different ranks are replicas. Throws Error (kInvalidArgument), naming the tensor, the ranks
// and the region, unless the distinct boxes cover the tensor exactly once.
Holdings ResolveHoldings(const TensorInfo& tensor, std::vector<OfferedBox> offers);

// Returns text such as "rank 3", "ranks 0, 2 and 4" or "ranks 0, 1, 2, 3 and 60 more".
std::string FormatRanks(std::span<const int> ranks);

}  // namespace shardkeep
