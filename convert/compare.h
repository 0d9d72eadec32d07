// Compares two checkpoints, whatever their formats and layouts.
#pragma once

#include "ckpt/diff.h"
#include "convert/transform/select.h"

namespace shardkeep {

// Compares the tensors and objects of `a` and `b` that `selection` selects, and returns their
// differences. This is Diff for checkpoints that may be conversions of each other. What Convert
// itself changes in a config.json gets a note, and does not count as a difference.
//
// If one side has Megatron's names and the other those of transformers, the side with Megatron's
// names is translated by the rule file at `rules_path`, or by the built-in rules if that is empty.
// Throws Error (kInvalidArgument) if `selection` leaves both sides empty, since they would pass for
// equal.
DiffReport Compare(const SourcePtr& a, const SourcePtr& b, const Selection& selection,
                   const Context& context = {}, DiffOptions options = {},
                   const std::string& rules_path = "");

}  // namespace shardkeep
