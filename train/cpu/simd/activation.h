// The activation functions and their derivatives, on vectors.
#pragma once

#include <cstdint>

#include "train/cpu/kernels.h"
#include "train/cpu/simd/exp.h"
#include "train/cpu/simd/vector.h"

namespace shardkeep::train::SHARDKEEP_ISA {

struct ValueAndSlope {
  Floats value;
  Floats slope;
};

// Returns the exact GELU, which is x times the normal distribution function, and its slope.
SHARDKEEP_INLINE inline ValueAndSlope Gelu(Floats x) {
  // The distribution's tail beyond |x| is exp(-x² / 2) · t · P(t), with these coefficients of P.
  // They are a least-squares fit of the relative error, which is 2e-7 for |x| <= 13.5.
  constexpr float kTail[] = {0.0364374295F, -0.160266578F, 0.211428985F, -0.0581639856F,
                             0.13082996F,   0.0992567092F, 0.120854452F, 0.119623035F};
  constexpr float kDensityAtZero = 0.398942280F;
  const Floats t = 1 / MulAdd(FromBits(Bits(x) & 0x7fffffff), Splat(0.3F), Splat(1));
  const Floats bell = Exp(x * x * -0.5F);
  const Floats tail = bell * t * Polynomial(kTail, t);
  const Floats below = x < 0 ? tail : 1 - tail;
  return {x * below, MulAdd(x * kDensityAtZero, bell, below)};
}

// Returns x · sigmoid(z) and its slope in x, where `dz` is the slope of z.
SHARDKEEP_INLINE inline ValueAndSlope TimesSigmoid(Floats x, Floats z, Floats dz) {
  const Floats sigmoid = 1 / (1 + Exp(-z));
  const Floats value = x * sigmoid;
  return {value, MulAdd(value * (1 - sigmoid), dz, sigmoid)};
}

// Returns GELU's tanh approximation and its slope. It computes (1 + tanh u) / 2 as sigmoid(2u),
// which loses no precision where u is negative.
SHARDKEEP_INLINE inline ValueAndSlope GeluTanh(Floats x) {
  constexpr float kLinear = 1.59576912F;  // This is 2 · sqrt(2 / pi).
  constexpr float kCubic = kLinear * 0.044715F;
  const Floats square = x * x;
  return TimesSigmoid(x, x * MulAdd(square, Splat(kCubic), Splat(kLinear)),
                      MulAdd(square, Splat(3 * kCubic), Splat(kLinear)));
}

SHARDKEEP_INLINE inline ValueAndSlope Silu(Floats x) { return TimesSigmoid(x, x, Splat(1)); }

SHARDKEEP_INLINE inline ValueAndSlope Relu(Floats x) {
  return {Max(Floats{}, x), x <= 0 ? Floats{} : Splat(1)};
}

template <ValueAndSlope (*kFunction)(Floats)>
void Forward(const float* x, const float* up, int64_t count, float* y) {
  ForVectors(count, [=](int64_t i, int64_t n) SHARDKEEP_INLINE {
    const Floats value = kFunction(Load(x + i, n)).value;
    Store(up != nullptr ? value * Load(up + i, n) : value, y + i, n);
  });
}

template <ValueAndSlope (*kFunction)(Floats)>
void Backward(const float* x, const float* up, const float* dy, int64_t count, float* dx,
              float* dup) {
  ForVectors(count, [=](int64_t i, int64_t n) SHARDKEEP_INLINE {
    const auto [value, slope] = kFunction(Load(x + i, n));
    Floats grad = Load(dy + i, n);
    if (up != nullptr) {
      const Floats factor = Load(up + i, n);
      Store(grad * value, dup + i, n);
      grad *= factor;
    }
    Store(grad * slope, dx + i, n);
  });
}

inline void Activate(Nonlinearity function, const float* x, const float* up, int64_t count,
                     float* y) {
  switch (function) {
    case Nonlinearity::kGelu:
      return Forward<Gelu>(x, up, count, y);
    case Nonlinearity::kGeluTanh:
      return Forward<GeluTanh>(x, up, count, y);
    case Nonlinearity::kRelu:
      return Forward<Relu>(x, up, count, y);
    case Nonlinearity::kSilu:
      return Forward<Silu>(x, up, count, y);
  }
}

inline void ActivateBackward(Nonlinearity function, const float* x, const float* up,
                             const float* dy, int64_t count, float* dx, float* dup) {
  switch (function) {
    case Nonlinearity::kGelu:
      return Backward<Gelu>(x, up, dy, count, dx, dup);
    case Nonlinearity::kGeluTanh:
      return Backward<GeluTanh>(x, up, dy, count, dx, dup);
    case Nonlinearity::kRelu:
      return Backward<Relu>(x, up, dy, count, dx, dup);
    case Nonlinearity::kSilu:
      return Backward<Silu>(x, up, dy, count, dx, dup);
  }
}

}  // namespace shardkeep::train::SHARDKEEP_ISA
