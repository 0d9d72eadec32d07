// What the bits of each dtype mean, one element at a time. The reference for the vector casts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ckpt/model/dtype.h"

namespace shardkeep {

// The bits of element `index`. Packed dtypes fill each byte from its lowest bit.
uint64_t ElementBits(DType dtype, const std::byte* data, int64_t index);

// The exact value of those bits, for any dtype but C64.
long double ValueOfBits(DType dtype, uint64_t bits);

// Rounds to F16, BF16, F32 or F64: to nearest, ties to even, and to infinity on overflow.
uint64_t RoundToBits(DType dtype, double value);

}  // namespace shardkeep
