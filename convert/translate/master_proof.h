// Checks that master weights belong to the weights that they are stored with.
#pragma once

#include "ckpt/model/source.h"
#include "convert/model/slots.h"

namespace shardkeep {

// Returns a Source with the same tensors at the same indices as `source`. Reading one of the master
// weights in `table` from it throws Error (kUnsupported) unless it rounds to its weight. If the
// format's reader has compared them already, this call only compares samples, and throws at once.
// Only F32 master weights of their weight's shape are compared, and none if Megatron trained with
// FP8 or FP4 weights or with 16-bit master weights.
SourcePtr WithMastersProved(SourcePtr source, const SlotTable& table);

}  // namespace shardkeep
