// Decides whether the ranks of a load each get their own copy of a value back.
#pragma once

#include <set>
#include <span>
#include <string>

#include "ckpt/dist/group.h"
#include "ckpt/load.h"
#include "ckpt/native/chosen_copies.h"

namespace shardkeep {

// Returns the choice with which this rank of `group` starts a load.
CopyChoice ChoiceForLoad(const LoadOptions& options, const Group& group);

// Returns the requested names for which some rank cannot get its own copy. All ranks get the first
// copy of those. `reads` and `objects` are what this rank asks of `source`. All ranks must call
// this together.
//
// A load gives each rank its own copy of a value only in the layout that saved it: every rank asks
// for the boxes that it held, of this tensor and of all others that are requested.
//
// Throws Error (kInvalidArgument) if `take_first` does not cover such a name, or, in a strict load,
// a requested value of which a rank leaves out its own copy.
std::set<std::string> NamesWithoutOwnCopies(const ChosenCopies& source,
                                            std::span<const TensorRead> reads,
                                            const std::set<std::string>& objects, bool is_strict,
                                            const Group& group);

}  // namespace shardkeep
