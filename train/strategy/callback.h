// The hooks through which logging, saving and other code follow a training run.
#pragma once

#include <cstdint>
#include <optional>

#include "train/device/matrix.h"
#include "train/strategy/pipeline_schedule.h"

namespace shardkeep::train {

// The metrics of one step. They are the same on all ranks, apart from `seconds`.
struct StepMetrics {
  int64_t step = 0;  // The step's number, counted from 1.
  double loss = 0;
  double grad_norm = 0;  // The gradient's norm before clipping.
  double lr = 0;
  bool skipped = false;  // Whether the update was skipped because the gradient was not finite.
  int64_t consumed_samples = 0;
  int64_t tokens = 0;   // The tokens in this step, including the encoder's but not padding.
  int64_t cropped = 0;  // The number of this step's samples that were cropped.
  double seconds = 0;   // The time since the step before, not counting validation.
  std::optional<double> validation_loss;
};

struct StepEnd {
  int64_t step = 0;
  // Whether the step is saved. If it is, the metrics of all steps up to it have been reported.
  bool is_saved = false;
  bool is_last = false;  // Whether the job stops after this step, for whatever reason.
};

// A set of hooks, which are called on every rank, in the order in which the callbacks were added. A
// hook that throws must do so on all ranks alike.
class Callback {
 public:
  virtual ~Callback() = default;

  virtual void OnStepStart(int64_t /*step*/) {}

  // OnMicroBatchStart, OnOutput and OnMicroBatchEnd are also called in validation and evaluation.
  virtual void OnMicroBatchStart(const Unit& /*unit*/) {}
  // This hook gets the model's output on the last pipeline stage, before the loss is computed.
  virtual void OnOutput(int /*micro_batch*/, const Matrix& /*output*/) {}
  virtual void OnMicroBatchEnd(const Unit& /*unit*/) {}

  // This hook is called just before the weights and the optimizer state change.
  virtual void OnOptimizerStep() {}

  // This hook is called when all the step's work is queued. The device may not have finished it.
  virtual void OnStepEnd(const StepEnd& /*end*/) {}

  // This hook is called once for each step, in order, when the device has finished the step. That
  // may be during the next step, and at different points on different ranks, so it must not throw
  // or wait for other ranks.
  virtual void OnMetrics(const StepMetrics& /*metrics*/) {}
};

}  // namespace shardkeep::train
