// Computes the scalars of an Adam step, with code that the CPU and the GPU both run.
#pragma once

#include <cstdint>
#include <limits>

#include "train/device/ops.h"

namespace shardkeep::train {

// Returns base^exponent, by repeated squaring. std::pow would not do, since its last bit differs
// between a host's library and a GPU's.
constexpr double WholePower(double base, int64_t exponent) {
  double power = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 != 0) power *= base;
  }
  return power;
}

// Returns the scalars that Ops::PrepareAdam sets when `steps` updates have been made, where `root`
// is sqrt(squares).
constexpr AdamScalars NextAdamScalars(const AdamOptions& options, int64_t steps, double root,
                                      double divisor) {
  const double count = divisor < 1 ? 1 : divisor;
  const double norm = root / count;
  const double most = options.max_grad_norm / (norm + 1e-6);
  AdamScalars scalars;
  scalars.grad_norm = static_cast<float>(norm);
  scalars.grad_scale =
      static_cast<float>((options.max_grad_norm > 0 && most < 1 ? most : 1) / count);
  scalars.skipped = scalars.grad_norm <= std::numeric_limits<float>::max() ? 0 : 1;
  scalars.step = steps + 1 - scalars.skipped;
  if (options.bias_correction) {
    scalars.correction1 = static_cast<float>(1 - WholePower(options.beta1, scalars.step));
    scalars.correction2 = static_cast<float>(1 - WholePower(options.beta2, scalars.step));
  }
  return scalars;
}

}  // namespace shardkeep::train
