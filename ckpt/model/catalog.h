// The part of a manifest, or of a save's plan, that lists the tensors.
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
  std::vector<TensorInfo> tensors;  // The tensors, sorted by name. Each has a cut.
  // Each tensor has an entry, which gives the number of the file that holds each of its cells.
  std::vector<std::shared_ptr<const Runs>> owners;

  // Returns the index of the tensor `name`, which must exist.
  size_t IndexOf(const std::string& name) const {
    return std::ranges::lower_bound(tensors, name, {}, &TensorInfo::name) - tensors.begin();
  }

  // Calls `visit(tensor, piece, file)` for each stored piece. Aliases have none.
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
