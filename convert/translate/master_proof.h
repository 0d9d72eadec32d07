#pragma once

#include "ckpt/model/source.h"
#include "convert/model/slots.h"

namespace shardkeep {

// Returns `source` with the same tensors in the same places, but reading a master of `table` throws
// Error (kUnsupported) unless it rounds to its weight. Some pairs are compared at once instead.
SourcePtr WithMastersProved(SourcePtr source, const SlotTable& table);

}  // namespace shardkeep
