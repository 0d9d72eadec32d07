// Compares two arrays element by element, for Diff.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ckpt/diff.h"
#include "ckpt/model/dtype.h"

namespace shardkeep {

struct Mismatches {
  int64_t count = 0;
  double max_difference = 0;  // The largest difference. It is infinite where only one side is NaN.

  Mismatches& operator+=(const Mismatches& other);
};

// Compares `count` contiguous elements of `a` and `b` by their bits, or by their values if there is
// a `tolerance`. The dtypes may differ only with a tolerance, and only if both are floats.
Mismatches CompareElements(DType a_dtype, const std::byte* a, DType b_dtype, const std::byte* b,
                           int64_t count, const std::optional<Tolerance>& tolerance);

}  // namespace shardkeep
