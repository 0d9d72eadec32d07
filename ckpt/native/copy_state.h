// Turns a state whose replicas differ into one in which each distinct copy is a tensor of its own.
#pragma once

#include <span>
#include <vector>

#include "ckpt/device/snapshot.h"
#include "ckpt/model/catalog.h"
#include "ckpt/model/copy_table.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep {

// A state and its pieces. Moving the struct keeps `pieces` valid, but copying it does not.
struct CopyState {
  StateDict state;
  // The pieces in the order of PiecesOf(state), with what was known of each before.
  std::vector<TypedPiece> pieces;
};

// Returns the tensors and aliases of `state` as `rank` saves them when the replicas in `copies`
// differ: under the names of their copies, with each copy after the first added by the lowest rank
// that holds it. The memory is that of `pieces`, which are those of `state` or copies of them.
// `catalog` is that of all ranks' states. Throws Error (kInvalidArgument) if the name of a copy is
// taken.
CopyState WithCopiesApart(const StateDict& state, std::span<const TypedPiece> pieces,
                          const Catalog& catalog, const CopyTable& copies, int rank);

}  // namespace shardkeep
