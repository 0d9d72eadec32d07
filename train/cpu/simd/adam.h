// The optimizer's inner loops. They must be compiled with -ffp-contract=off, so that they round as
// Ops::Adam specifies.
#pragma once

#include <cstdint>

#include "train/cpu/kernels.h"
#include "train/cpu/simd/vector.h"

namespace shardkeep::train::SHARDKEEP_ISA {

// Returns the sum of the squares of `x`. It is formed in FP64, where the square of no finite FP32
// overflows or vanishes.
inline double SumSquares(const float* x, int64_t count) {
  using Doubles [[gnu::vector_size(4 * kLanes)]] = double;
  constexpr int64_t kHalf = kLanes / 2;
  constexpr int kSums = 4;  // So many independent sums hide the latency of an addition.
  Doubles sums[kSums] = {};
  int64_t first = 0;
  for (; first + kSums * kHalf <= count; first += kSums * kHalf) {
#pragma GCC unroll 4
    for (int i = 0; i < kSums; ++i) {
      Doubles wide = {};
#pragma GCC unroll 4
      for (int lane = 0; lane < kHalf; ++lane) wide[lane] = x[first + i * kHalf + lane];
      sums[i] += wide * wide;
    }
  }
  const Doubles lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double total = 0;
  for (int lane = 0; lane < kHalf; ++lane) total += lanes[lane];
  for (; first < count; ++first) total += double{x[first]} * x[first];
  return total;
}

inline Floats Lerp(float beta, Floats x, Floats y) {
  return Fma(Splat(beta), y, Fma(Splat(-beta), x, x));
}

SHARDKEEP_INLINE inline Floats LoadMaster(const AdamRun& run, int64_t i, int64_t n) {
  if (run.weights != nullptr) return Load(run.weights + i, n);
  const Floats weight = Load(run.bf16_weights + i, n);
  if (run.remainders == nullptr) return weight;
  const Ints remainder = Ints(Bits(Load(run.remainders + i, n))) >> 16;
  return FromBits(Bits(weight) + Words(remainder));
}

SHARDKEEP_INLINE inline void StoreMaster(Floats master, const AdamRun& run, int64_t i, int64_t n) {
  if (run.remainders != nullptr) {
    Store(Shorten((Bits(master) + 0x8000) >> 16), run.bf16_weights + i, n);
    Store(Shorten(Bits(master) & 0xffff), run.remainders + i, n);
    return;
  }
  if (run.weights != nullptr) Store(master, run.weights + i, n);
  if (run.bf16_weights != nullptr) Store(Narrow(master), run.bf16_weights + i, n);
}

inline void Adam(const AdamOptions& adam_options, const AdamScalars& adam_scalars,
                 const AdamRun& adam_run) {
  // No store can alias these local copies, so the compiler keeps them in registers.
  const AdamOptions options = adam_options;
  const AdamScalars scalars = adam_scalars;
  const AdamRun run = adam_run;
  ForVectors(run.count, [&](int64_t i, int64_t n) SHARDKEEP_INLINE {
    const Floats p = LoadMaster(run, i, n);
    Floats g = run.grads != nullptr ? Load(run.grads + i, n) : Load(run.bf16_grads + i, n);
    g *= scalars.grad_scale;
    if (!options.decoupled_decay) g += run.decay * p;
    const Floats m = Lerp(options.beta1, g, Load(run.exp_avg + i, n));
    const Floats v = Lerp(options.beta2, g * g, Load(run.exp_avg_sq + i, n));
    Floats u = (m / scalars.correction1) / (Sqrt(v / scalars.correction2) + options.epsilon);
    if (options.decoupled_decay) u += run.decay * p;
    Store(m, run.exp_avg + i, n);
    Store(v, run.exp_avg_sq + i, n);
    StoreMaster(p - run.lr * u, run, i, n);
  });
}

}  // namespace shardkeep::train::SHARDKEEP_ISA
