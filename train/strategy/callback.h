#pragma once

#include <cstdint>
#include <optional>

#include "train/device/matrix.h"
#include "train/strategy/pipeline_schedule.h"

namespace shardkeep::train {

// All ranks have the same, apart from the time.
struct StepMetrics {
  int64_t step = 0;  // From 1.
  double loss = 0;
  double grad_norm = 0;  // Before clipping.
  double lr = 0;
  bool skipped = false;  // The gradient was not finite.
  int64_t consumed_samples = 0;
  int64_t tokens = 0;   // In this step, sources included and padding not.
  int64_t cropped = 0;  // Of its samples.
  double seconds = 0;   // Since the step before, without validation.
  std::optional<double> validation_loss;
};

struct StepEnd {
  int64_t step = 0;
  bool is_saved = false;  // The metrics of all steps up to it have then been reported.
  bool is_last = false;   // The job stops here, for whatever reason.
};

// Hooks, which are called on every rank in the order of registration. One that throws must do so on
// all ranks alike.
class Callback {
 public:
  virtual ~Callback() = default;

  virtual void OnStepStart(int64_t /*step*/) {}

  // These three also fire in validation and evaluation.
  virtual void OnMicroBatchStart(const Unit& /*unit*/) {}
  // On the last stage, before the loss is taken.
  virtual void OnOutput(int /*micro_batch*/, const Matrix& /*output*/) {}
  virtual void OnMicroBatchEnd(const Unit& /*unit*/) {}

  // Weights and optimizer state change only after this.
  virtual void OnOptimizerStep() {}

  // The step's work is queued.
  virtual void OnStepEnd(const StepEnd& /*end*/) {}

  // Once for each step, in order, when the device has got there. That may be during the next step,
  // and at different points on different ranks, so this hook must not throw or wait for them.
  virtual void OnMetrics(const StepMetrics& /*metrics*/) {}
};

}  // namespace shardkeep::train
