// Two softmaxes: that of the loss, which runs along a row, and that of attention, which runs down
// the columns of a tile.
#pragma once

#include <cstdint>

#include "train/cpu/kernels.h"
#include "train/cpu/simd/exp.h"
#include "train/cpu/simd/vector.h"

namespace shardkeep::train::SHARDKEEP_ISA {

inline float Largest(const float* x, int64_t count) {
  Floats lanes = Splat(-kInfinity);
  ForVectors(count, [&](int64_t i, int64_t n) SHARDKEEP_INLINE {
    lanes = Max(First(n, Load(x + i, n), -kInfinity), lanes);
  });
  float largest = -kInfinity;
  for (int i = 0; i < kLanes; ++i) largest = lanes[i] > largest ? lanes[i] : largest;
  return largest;
}

inline float SumExp(const float* x, float shift, int64_t count) {
  // Groups of this many terms are summed in FP32, and the groups in FP64. In FP32 alone, a long
  // tail of small terms would be lost beside the largest.
  constexpr int64_t kRun = 256;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Floats sum = {};
    ForVectors(Least(kRun, count - first), [&](int64_t i, int64_t n) SHARDKEEP_INLINE {
      sum += First(n, Exp(Load(x + first + i, n) - shift));
    });
    total += Sum(sum);
  }
  return static_cast<float>(total);
}

inline void ScaledExp(const float* x, float shift, float factor, int64_t count, float* y) {
  ForVectors(count, [=](int64_t i, int64_t n) SHARDKEEP_INLINE {
    Store(Exp(Load(x + i, n) - shift) * factor, y + i, n);
  });
}

inline void SoftmaxStep(const ScoreTile& tile, float* largest, float* sums, float* out,
                        int64_t out_rows) {
  const auto [scores, keys, width] = tile;
  for (int64_t query = 0; query < width; query += kLanes) {
    const Floats before = Load(largest + query);
    Floats after = before;
    for (int64_t key = 0; key < keys; ++key) after = Max(Load(scores + key * width + query), after);
    Store(after, largest + query);

    // A query that has seen no key yet is shifted by 0, since -inf - -inf would be NaN.
    const Floats shift = after == -kInfinity ? Floats{} : after;
    Floats sum = {};
    for (int64_t key = 0; key < keys; ++key) {
      float* at = scores + key * width + query;
      const Floats term = Exp(Load(at) - shift);
      Store(term, at);
      sum += term;
    }

    const Floats shrink = Exp(before - shift);
    Store(MulAdd(Load(sums + query), shrink, sum), sums + query);
    for (int64_t row = 0; row < out_rows; ++row) {
      float* at = out + row * width + query;
      Store(Load(at) * shrink, at);
    }
  }
}

inline void SoftmaxBackward(const ScoreTile& tile, const float* log_sums, const float* dots,
                            const float* factors, float* grads) {
  const auto [scores, keys, width] = tile;
  for (int64_t key = 0; key < keys; ++key) {
    for (int64_t query = 0; query < width; query += kLanes) {
      const int64_t at = key * width + query;
      const Floats probability = Exp(Load(scores + at) - Load(log_sums + query));
      const Floats factor = factors != nullptr ? Load(factors + at) : Splat(1);
      Store(probability * factor, scores + at);
      Store(probability * MulAdd(Load(grads + at), factor, -Load(dots + query)), grads + at);
    }
  }
}

}  // namespace shardkeep::train::SHARDKEEP_ISA
