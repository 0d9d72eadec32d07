// The elementwise sum of the ranks' arrays, in a fixed order so that it is reproducible.
#pragma once

#include <cstddef>
#include <span>

#include "ckpt/model/dtype.h"

namespace shardkeep::train {

// Computes sum[i] = (terms[0][i] + terms[1][i]) + ..., for two or more arrays of F32, BF16 or F64.
// BF16 is added in FP32 and rounded once. `sum` may be one of the terms.
void OrderedSum(DType dtype, std::span<const std::byte* const> terms, std::span<std::byte> sum);

}  // namespace shardkeep::train
