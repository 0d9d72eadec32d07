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

  // Calls `visit(tensor, piece, file)` for each stored piece, so not for those of aliases.
  template <typename Visitor>
  void ForEachStoredPiece(Visitor visit) const {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].alias_of) continue;
      tensors[i].cut->ForEachPiece(WholeBox(tensors[i].shape), [&](int64_t cell, const Box& piece) {
        visit(i, piece, (*owners[i])[cell]);
      });
    }
  }
};

}  // namespace shardkeep
