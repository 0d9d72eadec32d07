// Steps that apply to any source with Megatron's names, whether or not it is then translated.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Returns `source` without a wrapper's prefix, such as NeMo's "module.", on its weights, their
// optimizer state and their modules' objects.
SourcePtr WithoutMegatronWrapper(SourcePtr source, const Context& context);

// Throws Error (kInvalidArgument) if the source lacks weights that its arguments call for. That can
// be known only where built-in rules cover the arguments and all the weights that are there.
void CheckMegatronModelIsWhole(const Source& source);

}  // namespace shardkeep
