#include "ckpt/memory/compare.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ckpt/memory/numeric.h"

namespace shardkeep {
namespace {

// In long double, so that 64-bit integers are exact.
struct Gap {
  long double size;
  long double reference;  // |b|
};

Gap RealGap(DType a_dtype, uint64_t a_bits, DType b_dtype, uint64_t b_bits) {
  const long double a = ValueOfBits(a_dtype, a_bits);
  const long double b = ValueOfBits(b_dtype, b_bits);
  if (std::isfinite(a) && std::isfinite(b)) return {std::abs(a - b), std::abs(b)};
  const bool same = a == b || (std::isnan(a) && std::isnan(b));
  return {same ? 0 : HUGE_VALL, 0};
}

Gap ComplexGap(uint64_t a_bits, uint64_t b_bits) {
  const Gap real = RealGap(DType::kF32, a_bits, DType::kF32, b_bits);
  const Gap imaginary = RealGap(DType::kF32, a_bits >> 32, DType::kF32, b_bits >> 32);
  return {std::hypot(real.size, imaginary.size), std::hypot(real.reference, imaginary.reference)};
}

}  // namespace

Mismatches& Mismatches::operator+=(const Mismatches& other) {
  count += other.count;
  max_difference = std::max(max_difference, other.max_difference);
  return *this;
}

Mismatches CompareElements(DType a_dtype, const std::byte* a, DType b_dtype, const std::byte* b,
                           int64_t count, const std::optional<Tolerance>& tolerance) {
  constexpr int64_t kStretch = 1024;
  const bool same_dtype = a_dtype == b_dtype;
  Mismatches found;
  for (int64_t begin = 0; begin < count; begin += kStretch) {
    const int64_t end = std::min(count, begin + kStretch);
    const int64_t skipped = ByteCount(a_dtype, begin);
    if (same_dtype && std::memcmp(a + skipped, b + skipped, ByteCount(a_dtype, end - begin)) == 0) {
      continue;
    }
    for (int64_t i = begin; i < end; ++i) {
      const uint64_t a_bits = ElementBits(a_dtype, a, i);
      const uint64_t b_bits = ElementBits(b_dtype, b, i);
      if (same_dtype && a_bits == b_bits) continue;
      const Gap gap = a_dtype == DType::kC64 ? ComplexGap(a_bits, b_bits)
                                             : RealGap(a_dtype, a_bits, b_dtype, b_bits);
      if (tolerance && gap.size <= tolerance->absolute + tolerance->relative * gap.reference)
        continue;
      found += {1, static_cast<double>(gap.size)};
    }
  }
  return found;
}

}  // namespace shardkeep
