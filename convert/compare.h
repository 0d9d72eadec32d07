#pragma once

#include "ckpt/diff.h"
#include "convert/transform/select.h"

namespace shardkeep {

// Diff of the selected names, for checkpoints that may be conversions of each other: what Convert
// itself changes in a config.json is noted, and does not count. A Megatron model is
// translated to be compared with one under the names of transformers, by the rules at `rules_path`
// or else the built-in ones. Throws Error (kInvalidArgument) if the selection leaves nothing on
// either side, which would otherwise pass for equal.
DiffReport Compare(const SourcePtr& a, const SourcePtr& b, const Selection& selection,
                   const Context& context = {}, DiffOptions options = {},
                   const std::string& rules_path = "");

}  // namespace shardkeep
