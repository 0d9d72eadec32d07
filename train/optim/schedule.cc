#include "train/optim/schedule.h"

#include <cmath>
#include <numbers>

namespace shardkeep::train {
namespace {

double Ratio(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

}  // namespace

double Schedule::RateAfter(int64_t steps, int64_t samples) const {
  if (kind == Kind::kCorrDiff) {
    if (samples < lr_rampup) return lr * Ratio(samples, lr_rampup);
    const int64_t intervals = (samples - lr_rampup) / lr_decay_rate;
    return lr * std::pow(lr_decay, static_cast<double>(intervals));
  }
  if (steps < warmup_steps) return lr * Ratio(steps, warmup_steps);
  if (kind == Kind::kConstant) return lr;
  if (steps >= decay_steps) return min_lr;
  const double done = Ratio(steps - warmup_steps, decay_steps - warmup_steps);
  const double left =
      kind == Kind::kLinear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return min_lr + (lr - min_lr) * left;
}

}  // namespace shardkeep::train
