#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ckpt/context.h"
#include "ckpt/run_manager.h"
#include "train/strategy/callback.h"

namespace shardkeep::train {

// Saves the steps that are to be saved. An asynchronous save copies the state during the next
// forward and backward pass, and writes it during the steps after that.
class Checkpointer final : public Callback {
 public:
  // `run` is borrowed.
  Checkpointer(RunManager& run, bool async, std::function<StateDict()> describe,
               const Context& context);

  // Collective. Plans, so that the first save stalls no longer than later ones.
  void Prepare();

  // Names a step that the saves from now on must not prune.
  void Spare(std::optional<int64_t> step) { spared_ = step; }

  void OnOptimizerStep() override;
  void OnStepEnd(const StepEnd& end) override;
  void OnMetrics(const StepMetrics& metrics) override { metric_ = metrics.validation_loss; }

  double lost_seconds() const { return lost_seconds_; }

 private:
  void Timed(const std::function<void()>& wait);

  RunManager& run_;
  bool async_;
  std::function<StateDict()> describe_;
  Group group_;
  std::optional<SaveHandle> in_flight_;
  std::optional<int64_t> spared_;
  std::optional<double> metric_;  // The newest step that was reported has this metric.
  double lost_seconds_ = 0;
};

}  // namespace shardkeep::train
