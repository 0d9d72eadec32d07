// The schedules of the learning rate.
#pragma once

#include <cstdint>

namespace shardkeep::train {

// A schedule, which gives the learning rate as a function of the position in the run. So it has no
// state to save.
struct Schedule {
  enum class Kind : uint8_t { kConstant, kLinear, kCosine, kCorrDiff };

  Kind kind = Kind::kConstant;
  double lr = 3e-4;

  // All kinds but kCorrDiff use these fields, and count steps. A linear or cosine rate is `min_lr`
  // from `decay_steps` on.
  int64_t warmup_steps = 0;
  int64_t decay_steps = 0;
  double min_lr = 0;

  // kCorrDiff uses these fields, and counts samples. The rate rises over `lr_rampup` samples, and
  // is then multiplied by `lr_decay` every `lr_decay_rate` samples.
  int64_t lr_rampup = 0;
  double lr_decay = 1;
  int64_t lr_decay_rate = 500'000;

  // Returns the rate for the next step, after `steps` steps and `samples` samples. As in
  // transformers, a warm-up starts at 0.
  double RateAfter(int64_t steps, int64_t samples) const;
};

}  // namespace shardkeep::train
