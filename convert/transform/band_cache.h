#pragma once

#include <cstdint>

#include "ckpt/model/source.h"

namespace shardkeep {

// For a pass that streams `source` in small tiles. A few rows of a tensor that is stored transposed
// touch all of its stored rows, so such a tensor is read in bands of up to half of
// `capacity_bytes`, and each band is kept until all of it has been asked for. Returns `source` if
// it has none.
SourcePtr WithBandCache(SourcePtr source, int64_t capacity_bytes);

}  // namespace shardkeep
