// The exponential function on vectors.
#pragma once

#include <cstddef>

#include "train/cpu/simd/vector.h"

namespace shardkeep::train::SHARDKEEP_ISA {

// Evaluates a polynomial at `x`. The coefficient of the highest power comes first.
template <size_t kCount>
SHARDKEEP_INLINE inline Floats Polynomial(const float (&coefficients)[kCount], Floats x) {
  Floats sum = Splat(coefficients[0]);
#pragma GCC unroll 8
  for (size_t i = 1; i < kCount; ++i) sum = MulAdd(sum, x, Splat(coefficients[i]));
  return sum;
}

// Returns exp(x) with a relative error of at most 2e-7. The result is 0 below -87.7, infinite above
// 88.4, and NaN for NaN.
SHARDKEEP_INLINE inline Floats Exp(Floats x) {
  // Adding this constant rounds a float to an integer n, and leaves the biased exponent of 2^n in
  // the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kLog2E = 1.44269504F;
  // ln 2 is split into two parts. The first has so few bits that its product with n is exact.
  constexpr float kLn2High = 0x1.62ep-1F;
  constexpr float kLn2Low = 3.19461849e-5F;
  // These coefficients of exp(r) are a least-squares fit of the relative error, for |r| <= ln 2 /
  // 2.
  constexpr float kExp[] = {
      0.00137513143F, 0.00836894475F, 0.0416695364F, 0.166665182F, 0.499999881F, 1, 1};

  x = Min(Splat(89), Max(Splat(-88), x));
  const Floats rounded = MulAdd(x, Splat(kLog2E), Splat(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = MulAdd(n, Splat(-kLn2Low), MulAdd(n, Splat(-kLn2High), x));
  return Polynomial(kExp, r) * FromBits(Bits(rounded) << 23);
}

}  // namespace shardkeep::train::SHARDKEEP_ISA
