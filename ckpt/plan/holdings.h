#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ckpt/model/cut.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

struct RankBoxes {
  int rank = 0;
  const std::vector<Box>* boxes = nullptr;
};

// Who holds which part of a tensor.
struct Holdings {
  struct Cell {
    int64_t elements = 0;
    std::vector<int> ranks;  // Ascending. More than one means replicas.
  };

  std::shared_ptr<const Cut> cut;
  std::vector<Cell> cells;
};

// Equal boxes from different ranks are replicas. Throws Error (kInvalidArgument), naming the
// tensor, the ranks and the region, unless the distinct boxes cover the tensor exactly once.
Holdings ResolveHoldings(const TensorInfo& tensor, std::span<const RankBoxes> offers);

// "rank 3", "ranks 0, 2 and 4", "ranks 0, 1, 2, 3 and 60 more".
std::string FormatRanks(std::span<const int> ranks);

}  // namespace shardkeep
