#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ckpt/model/dtype.h"

namespace shardkeep {

// Values are close if |a - b| <= absolute + relative * |b|. NaN is close to NaN.
struct Tolerance {
  double absolute = 0;
  double relative = 0;
};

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
