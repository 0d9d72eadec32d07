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

// Who holds which part of a tensor.
struct Holdings {
  struct Cell {
    int64_t elements = 0;
    std::span<const int> ranks;  // Ascending. More than one means replicas.
  };

  Holdings() = default;
  Holdings(Holdings&&) = default;
  Holdings& operator=(Holdings&&) = default;

  std::shared_ptr<const Cut> cut;
  std::vector<Cell> cells;
  std::vector<int> ranks;  // What the cells point into.
};

// Equal boxes from different ranks are replicas. Throws Error (kInvalidArgument), naming the
// tensor, the ranks and the region, unless the distinct boxes cover the tensor exactly once.
Holdings ResolveHoldings(const TensorInfo& tensor, std::vector<OfferedBox> offers);

// "rank 3", "ranks 0, 2 and 4", "ranks 0, 1, 2, 3 and 60 more".
std::string FormatRanks(std::span<const int> ranks);

}  // namespace shardkeep
