#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "ckpt/model/cut.h"
#include "ckpt/model/runs.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// The tensors of a native checkpoint, and where their pieces are. Tensors that are cut alike share
// their tables. An alias has those of its target.
struct Catalog {
  std::vector<TensorInfo> tensors;                  // Sorted by name; each has a cut.
  std::vector<std::shared_ptr<const Runs>> owners;  // Per tensor: the file number of each cell.

  // The place of a tensor that is known to be there.
  size_t IndexOf(const std::string& name) const {
    return std::ranges::lower_bound(tensors, name, {}, &TensorInfo::name) - tensors.begin();
  }
};

}  // namespace shardkeep
