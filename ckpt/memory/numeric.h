// Decodes and rounds one element of any dtype at a time. The vectorized casts are tested against
// these functions.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ckpt/model/dtype.h"

namespace shardkeep {

// Returns the bits of element `index` of `data`. Packed dtypes fill each byte from its lowest bit.
uint64_t ElementBits(DType dtype, const std::byte* data, int64_t index);

// Returns the exact value that `bits` encode, in any dtype but C64.
long double ValueOfBits(DType dtype, uint64_t bits);

// Returns the bits of `value` in `dtype`, which is F16, BF16, F32 or F64. It rounds to nearest,
// with ties to even, and to infinity on overflow.
uint64_t RoundToBits(DType dtype, double value);

}  // namespace shardkeep
