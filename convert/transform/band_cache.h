// A cache that makes it cheap to stream tensors that are stored transposed.
#pragma once

#include <cstdint>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns `source` with a cache of up to `capacity_bytes`, for a pass that streams it in small
// tiles. A few rows of a tensor that is stored transposed touch all of its stored rows. So such a
// tensor is read in bands of rows, of up to half the capacity, and each band is kept until all of
// it has been asked for, or its room is needed. Returns `source` itself if it has no large tensor
// of that kind, or if the capacity is too small to help.
SourcePtr WithBandCache(SourcePtr source, int64_t capacity_bytes);

}  // namespace shardkeep
