// The callback that saves a run's checkpoints.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ckpt/context.h"
#include "ckpt/run_manager.h"
#include "train/strategy/callback.h"

namespace shardkeep::train {

// Saves each step whose StepEnd has `is_saved` set. An asynchronous save copies the state during
// the next forward and backward pass, and writes it during the steps after that.
class Checkpointer final : public Callback {
 public:
  // The checkpointer borrows `run`. It calls `describe` to get the state to save.
  Checkpointer(RunManager& run, bool async, std::function<StateDict()> describe,
               const Context& context);

  // Plans the asynchronous saves ahead, so that the first stalls no longer than later ones. All
  // ranks must call this together.
  void Prepare();

  // Protects `step` from pruning by later saves, in place of the step that was protected before.
  void Spare(std::optional<int64_t> step) { spared_ = step; }

  void OnOptimizerStep() override;
  void OnStepEnd(const StepEnd& end) override;
  void OnMetrics(const StepMetrics& metrics) override { metric_ = metrics.validation_loss; }

  // Returns the seconds that this job has spent waiting for saves.
  double lost_seconds() const { return lost_seconds_; }

 private:
  void Timed(const std::function<void()>& wait);

  RunManager& run_;
  bool async_;
  std::function<StateDict()> describe_;
  Group group_;
  std::optional<SaveHandle> in_flight_;
  std::optional<int64_t> spared_;
  // The validation loss of the newest step that was reported, if it has one.
  std::optional<double> metric_;
  double lost_seconds_ = 0;
};

}  // namespace shardkeep::train
