#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ckpt/diff.h"
#include "ckpt/model/dtype.h"

namespace shardkeep {

struct Mismatches {
  int64_t count = 0;
  double max_difference = 0;  // Infinite where only one side is NaN.

  Mismatches& operator+=(const Mismatches& other);
};

// Compares `count` contiguous elements: their bits, or with a tolerance their values. The dtypes
// may differ only with a tolerance, and only if both are floats.
Mismatches CompareElements(DType a_dtype, const std::byte* a, DType b_dtype, const std::byte* b,
                           int64_t count, const std::optional<Tolerance>& tolerance);

}  // namespace shardkeep
