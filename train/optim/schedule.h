#pragma once

#include <cstdint>

namespace shardkeep::train {

// The learning rate is a function of the position in the run, and so has no state to lose.
struct Schedule {
  enum class Kind : uint8_t { kConstant, kLinear, kCosine, kCorrDiff };

  Kind kind = Kind::kConstant;
  double lr = 3e-4;

  // In steps, for all but kCorrDiff. The rate is `min_lr` from `decay_steps` on.
  int64_t warmup_steps = 0;
  int64_t decay_steps = 0;
  double min_lr = 0;

  // In samples, for kCorrDiff: after the ramp, times `lr_decay` every `lr_decay_rate`.
  int64_t lr_rampup = 0;
  double lr_decay = 1;
  int64_t lr_decay_rate = 500'000;

  // For the step that follows so many steps and samples. As in transformers, a warm-up starts at 0.
  double RateAfter(int64_t steps, int64_t samples) const;
};

}  // namespace shardkeep::train
