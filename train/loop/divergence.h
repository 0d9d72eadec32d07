// Decides whether a run has diverged, and which checkpoint it can go back to.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "train/strategy/callback.h"

namespace shardkeep::train {

// Distinguishes divergence from an occasional skipped step, and tracks the run's last good
// checkpoint. A step is bad if its loss or its gradient is not finite. A saved step is good once a
// later step is not bad, since only that shows that training can go on from its weights.
//
// Ranks that have reported the same steps get the same answers.
class DivergenceWatch {
 public:
  static constexpr int64_t kBadStepsThatDiverge = 10;

  // `resumed_step` is the step that the job has resumed, or 0 for a new run.
  explicit DivergenceWatch(int64_t resumed_step = 0);

  // Records the `metrics` of the next step. Returns false if that step is bad, or if the run has
  // diverged already.
  bool OnStep(const StepMetrics& metrics);
  // Records that the newest step has been saved.
  void OnSave() { newest_saved_ = step_; }
  // Records that the newest weights give a loss or a gradient that is not finite, on a batch where
  // earlier weights did not. The run has then diverged.
  void OnBrokenWeights();
  // Records that the job ends with the newest step. If the job took several steps and all were bad,
  // the run counts as diverged.
  void OnEnd();

  bool has_diverged() const { return !cause_.empty(); }
  // Returns whether the newest step should not be saved yet, because the run may be diverging.
  bool is_in_doubt() const { return bad_steps_ > (has_trained_ ? 1 : 0); }
  bool is_newest_step_bad() const { return bad_steps_ > 0; }
  // Returns the newest saved step that is good, or else the one that the job resumed, if any.
  std::optional<int64_t> good_step() const { return good_step_; }

  // Returns a message that says how the run has diverged and what to do. `good_path` is the
  // directory of good_step().
  std::string Explain(const std::string& good_path) const;

 private:
  void BlameBadSteps();

  int64_t step_ = 0;
  int64_t bad_steps_ = 0;     // The number of bad steps in a row, up to the newest.
  bool has_trained_ = false;  // Whether any step of this job was not bad.
  std::optional<int64_t> newest_saved_;
  std::optional<int64_t> good_step_;
  std::string cause_;
};

}  // namespace shardkeep::train
