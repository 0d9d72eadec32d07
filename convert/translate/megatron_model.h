// Steps on a source that has Megatron's names, whatever names it is to get.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Takes a wrapper such as NeMo's "module." off the weights, their state and their modules' objects.
SourcePtr WithoutMegatronWrapper(SourcePtr source, const Context& context);

// Throws Error (kInvalidArgument) if the source lacks weights that its arguments call for. That can
// be known only where built-in rules cover the arguments and all the weights that are there.
void CheckMegatronModelIsWhole(const Source& source);

}  // namespace shardkeep
