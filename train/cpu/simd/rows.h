// Elementwise arithmetic on rows, and their normalization.
#pragma once

#include <cstdint>

#include "train/cpu/kernels.h"
#include "train/cpu/simd/vector.h"

namespace shardkeep::train::SHARDKEEP_ISA {

inline void WidenRow(const uint16_t* from, int64_t count, float* to) {
  ForVectors(count,
             [=](int64_t i, int64_t n) SHARDKEEP_INLINE { Store(Load(from + i, n), to + i, n); });
}

inline void NarrowRow(const float* from, int64_t count, uint16_t* to) {
  ForVectors(count, [=](int64_t i, int64_t n)
                        SHARDKEEP_INLINE { Store(Narrow(Load(from + i, n)), to + i, n); });
}

inline void Add(const float* a, const float* b, int64_t count, float* sum) {
  ForVectors(count, [=](int64_t i, int64_t n)
                        SHARDKEEP_INLINE { Store(Load(a + i, n) + Load(b + i, n), sum + i, n); });
}

inline void MultiplyElements(const float* a, const float* b, int64_t count, float* product) {
  ForVectors(count, [=](int64_t i, int64_t n) SHARDKEEP_INLINE {
    Store(Load(a + i, n) * Load(b + i, n), product + i, n);
  });
}

inline void Scale(const float* x, float factor, int64_t count, float* y) {
  ForVectors(count, [=](int64_t i, int64_t n)
                        SHARDKEEP_INLINE { Store(Load(x + i, n) * factor, y + i, n); });
}

inline float Dot(const float* a, const float* b, int64_t count) {
  Floats sum = {};
  ForVectors(count, [&](int64_t i, int64_t n)
                        SHARDKEEP_INLINE { sum = MulAdd(Load(a + i, n), Load(b + i, n), sum); });
  return Sum(sum);
}

inline void Rotate(const float* cosines, const float* sines, float sign, int64_t half,
                   float* head) {
  ForVectors(half, [=](int64_t i, int64_t n) SHARDKEEP_INLINE {
    const Floats cosine = Load(cosines + i, n);
    const Floats sine = Load(sines + i, n) * sign;
    const Floats x = Load(head + i, n);
    const Floats y = Load(head + half + i, n);
    Store(x * cosine - y * sine, head + i, n);
    Store(y * cosine + x * sine, head + half + i, n);
  });
}

inline void Normalize(const NormRow& row, float epsilon, const float* bias, float* y) {
  const int64_t count = row.count;
  const float* x = row.x;
  const float* weight = row.weight;
  Floats sum = {};
  if (row.centered) {
    ForVectors(count, [&](int64_t i, int64_t n) SHARDKEEP_INLINE { sum += Load(x + i, n); });
  }
  const float mean = Sum(sum) / static_cast<float>(count);
  Floats squares = {};
  ForVectors(count, [&](int64_t i, int64_t n) SHARDKEEP_INLINE {
    const Floats centered = First(n, Load(x + i, n) - mean);
    squares = MulAdd(centered, centered, squares);
  });
  const float inverse = 1 / __builtin_sqrtf(Sum(squares) / static_cast<float>(count) + epsilon);
  row.statistics[0] = mean;
  row.statistics[1] = inverse;
  ForVectors(count, [=](int64_t i, int64_t n) SHARDKEEP_INLINE {
    const Floats scaled = (Load(x + i, n) - mean) * inverse * Load(weight + i, n);
    Store(bias != nullptr ? scaled + Load(bias + i, n) : scaled, y + i, n);
  });
}

inline void NormalizeBackward(const NormRow& row, const float* dy, float* dx, float* weight_grad,
                              float* bias_grad) {
  const int64_t count = row.count;
  const float* x = row.x;
  const float* weight = row.weight;
  const float mean = row.statistics[0];
  const float inverse = row.statistics[1];
  Floats sum = {};
  Floats dot = {};
  ForVectors(count, [&](int64_t i, int64_t n) SHARDKEEP_INLINE {
    const Floats normal = First(n, (Load(x + i, n) - mean) * inverse);
    const Floats grad = Load(dy + i, n);
    const Floats weighted = grad * Load(weight + i, n);
    sum += weighted;
    dot = MulAdd(weighted, normal, dot);
    Store(MulAdd(grad, normal, Load(weight_grad + i, n)), weight_grad + i, n);
    Store(grad + Load(bias_grad + i, n), bias_grad + i, n);
  });
  const float mean_grad = row.centered ? Sum(sum) / static_cast<float>(count) : 0;
  const float mean_dot = Sum(dot) / static_cast<float>(count);
  ForVectors(count, [=](int64_t i, int64_t n) SHARDKEEP_INLINE {
    const Floats normal = (Load(x + i, n) - mean) * inverse;
    const Floats grad = Load(dy + i, n) * Load(weight + i, n) - mean_grad - normal * mean_dot;
    Store(MulAdd(grad, Splat(inverse), Load(dx + i, n)), dx + i, n);
  });
}

}  // namespace shardkeep::train::SHARDKEEP_ISA
