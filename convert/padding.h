#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// `source` without the bytes that were never initialised, whose values mean nothing. Megatron's
// optimizer buckets give way to the parameters in them, or if those cannot be named, are left out
// with a note.
SourcePtr WithoutPadding(const SourcePtr& source, const Context& context);

}  // namespace shardkeep
