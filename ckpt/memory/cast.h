// Converts arrays between floating-point dtypes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ckpt/model/dtype.h"

namespace shardkeep {

// Returns whether `dtype` is F16, BF16, F32 or F64.
bool IsCastable(DType dtype);

// Converts `count` contiguous elements between castable dtypes, rounding once, to nearest even. A
// NaN becomes the quiet NaN of its sign, on every processor. Uses AVX2 where the processor has it.
// The arrays need no alignment, and must not overlap. Returns whether a finite value became
// infinite.
bool CastElements(DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to,
                  int64_t count);

}  // namespace shardkeep
