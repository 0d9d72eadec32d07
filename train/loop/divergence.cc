#include "train/loop/divergence.h"

#include <cmath>

#include <fmt/core.h>

namespace shardkeep::train {

DivergenceWatch::DivergenceWatch(int64_t resumed_step) : step_(resumed_step) {
  if (resumed_step > 0) good_step_ = newest_saved_ = resumed_step;
}

bool DivergenceWatch::OnStep(const StepMetrics& metrics) {
  // Some ranks learn of a step later than others, so later steps must not undo a divergence.
  if (has_diverged()) return false;
  step_ = metrics.step;
  if (metrics.skipped || !std::isfinite(metrics.loss)) {
    if (++bad_steps_ == kBadStepsThatDiverge) BlameBadSteps();
    return false;
  }
  bad_steps_ = 0;
  has_trained_ = true;
  good_step_ = newest_saved_;
  return true;
}

void DivergenceWatch::OnBrokenWeights() {
  cause_ =
      fmt::format("the weights of step {} give a loss or a gradient that is not finite", step_);
}

void DivergenceWatch::OnEnd() {
  if (!has_diverged() && !has_trained_ && bad_steps_ > 1) BlameBadSteps();
}

void DivergenceWatch::BlameBadSteps() {
  cause_ = fmt::format("the loss or the gradient was not finite in each of steps {} to {}",
                       step_ - bad_steps_ + 1, step_);
}

std::string DivergenceWatch::Explain(const std::string& good_path) const {
  constexpr const char* kCure = "Lower optimizer.lr, set optimizer.max_grad_norm or check the data";
  std::string rest;
  if (!good_step_) {
    rest = fmt::format("No good step has been saved. {}, and train in a new checkpoint.dir.",
                       has_trained_ ? kCure : "Check the model's weights and the data");
  } else if (has_trained_) {
    rest = fmt::format("The last good step is {}. {}, and train again to resume it.", good_path,
                       kCure);
  } else {
    rest = fmt::format(
        "This job has not made one update from {}, which it resumed. Check the data, or go back to "
        "an earlier step by setting checkpoint.resume_step.",
        good_path);
  }
  return fmt::format("training has diverged: {}. {}", cause_, rest);
}

}  // namespace shardkeep::train
