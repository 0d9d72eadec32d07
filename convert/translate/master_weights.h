#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Moves the optimizer's master copies to the names of their weights, tied names included, or with
// `keep_masters` copies them there. Remainders are joined and buckets named first. Frozen weights
// and buffers, which have no copy, stay as they are, with a note. Throws Error (kInvalidArgument)
// if the source has no master copies. Reading one that does not round to its weight throws too.
SourcePtr WithMasterWeights(SourcePtr source, bool keep_masters, const Context& context);

}  // namespace shardkeep
