#include "ckpt/ops/element_comparison.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "ckpt/memory/cast.h"
#include "ckpt/memory/numeric.h"

namespace shardkeep {
namespace {

constexpr int64_t kStretch = 1024;

// The difference of two elements. It is in long double, so that 64-bit integers are exact.
struct Gap {
  long double size;
  long double reference;  // The magnitude of b, to which a relative tolerance applies.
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

struct Side {
  DType dtype;
  const std::byte* data;

  Side From(int64_t element) const { return {dtype, data + ByteCount(dtype, element)}; }
  bool FitsFloat() const { return IsCastable(dtype) && dtype != DType::kF64; }
};

Mismatches CompareOne(Side a, Side b, int64_t i, const std::optional<Tolerance>& tolerance) {
  const uint64_t a_bits = ElementBits(a.dtype, a.data, i);
  const uint64_t b_bits = ElementBits(b.dtype, b.data, i);
  if (a.dtype == b.dtype && a_bits == b_bits) return {};
  const Gap gap = a.dtype == DType::kC64 ? ComplexGap(a_bits, b_bits)
                                         : RealGap(a.dtype, a_bits, b.dtype, b_bits);
  if (tolerance && gap.size <= tolerance->absolute + tolerance->relative * gap.reference) return {};
  return {1, static_cast<double>(gap.size)};
}

// Compares `count` elements as CompareOne does, but many times faster. It serves F16, BF16 and F32,
// the dtypes of nearly all weights.
Mismatches CompareFloats(Side a, Side b, int64_t count, const std::optional<Tolerance>& tolerance) {
  std::array<float, kStretch> x;
  std::array<float, kStretch> y;
  CastElements(a.dtype, a.data, DType::kF32, reinterpret_cast<std::byte*>(x.data()), count);
  CastElements(b.dtype, b.data, DType::kF32, reinterpret_cast<std::byte*>(y.data()), count);
  const Tolerance allowed = tolerance.value_or(Tolerance());
  Mismatches found;
  for (int64_t i = 0; i < count; ++i) {
    const double gap = std::abs(double{x[i]} - y[i]);
    if (!std::isfinite(gap) || (!tolerance && gap == 0)) {
      found += CompareOne(a, b, i, tolerance);
    } else if (gap > allowed.absolute + allowed.relative * std::abs(y[i])) {
      found += {1, gap};
    }
  }
  return found;
}

}  // namespace

Mismatches& Mismatches::operator+=(const Mismatches& other) {
  count += other.count;
  max_difference = std::max(max_difference, other.max_difference);
  return *this;
}

Mismatches CompareElements(DType a_dtype, const std::byte* a, DType b_dtype, const std::byte* b,
                           int64_t count, const std::optional<Tolerance>& tolerance) {
  Mismatches found;
  for (int64_t begin = 0; begin < count; begin += kStretch) {
    const int64_t size = std::min(count - begin, kStretch);
    const Side x = Side{a_dtype, a}.From(begin);
    const Side y = Side{b_dtype, b}.From(begin);
    if (a_dtype == b_dtype && std::memcmp(x.data, y.data, ByteCount(a_dtype, size)) == 0) continue;
    if (x.FitsFloat() && y.FitsFloat()) {
      found += CompareFloats(x, y, size, tolerance);
    } else {
      for (int64_t i = 0; i < size; ++i) found += CompareOne(x, y, i, tolerance);
    }
  }
  return found;
}

}  // namespace shardkeep
