// Replaces a model's weights by the optimizer's more precise master weights.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Returns `source` with each weight replaced by the optimizer's master weight, under all its tied
// names. The master weights lose their own names, unless `keep_masters` is set. Remainders are
// joined and buckets are named first. Frozen weights and buffers, which have no master weight, stay
// as they are. A note lists those that are floats of less than 32 bits.
//
// Throws Error (kInvalidArgument) if `source` has no master weights. If one does not fit its weight
// or does not round to it, this call or a later read throws kUnsupported.
SourcePtr WithMasterWeights(SourcePtr source, bool keep_masters, const Context& context);

}  // namespace shardkeep
