// The training loop, which `shardkeep train` runs.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "ckpt/base/error.h"
#include "ckpt/context.h"
#include "ckpt/run_manager.h"
#include "train/config/config.h"
#include "train/loop/checkpointer.h"
#include "train/loop/divergence.h"
#include "train/loop/metrics_log.h"
#include "train/loop/session.h"
#include "train/loop/tensorboard_log.h"

namespace shardkeep::train {

// Trains one run on this job's ranks. All ranks must call the constructor and Fit together. A
// mistake in the configuration, the data or a checkpoint throws the same Error on all ranks.
class Trainer {
 public:
  // Resumes the configured step, or the newest intact one in the run's directory, or else starts
  // from the configured model. A configuration that does not fit the model or the job is refused
  // before weights or data are read.
  Trainer(Config config, const Context& context);

  // Adds `callback`, which the trainer borrows. Its hooks are called before those that log and
  // save.
  void AddCallback(Callback& callback) { session_->strategy().AddCallback(callback); }

  // Trains up to the last step, to `stop_after`, or to the end of a step during which `should_stop`
  // has become true on any rank. The final step is saved when this returns. Call it only once.
  //
  // Throws Error (kInvalidArgument) if the run diverges. Steps that were saved after its last good
  // one, if it has one, are then abandoned. If the next batch cannot be read, it saves the current
  // step and then throws.
  void Fit(const std::function<bool()>& should_stop = {});

  const Config& config() const { return config_; }
  const Session& session() const { return *session_; }
  std::string StepPath(int64_t step) const { return run_.StepPath(step); }
  // Returns the seconds that this job has spent waiting for saves.
  double checkpoint_seconds() const { return checkpointer_.lost_seconds(); }

 private:
  using Clock = std::chrono::steady_clock;

  // A step whose metrics are still being downloaded from the device.
  struct Pending {
    StepMetrics metrics;
    Totals totals;
    AdamScalars scalars;
    Device::Mark mark = 0;
    MicroBatch first_micro_batch;
  };

  void ReadingData(const std::function<void()>& read);
  void QueueStep(const GlobalBatch& batch);
  void Report(bool all, bool validate);
  double Validate();
  void DecideOnSave(StepEnd& end);
  bool CanTrainOn(const MicroBatch& batch);
  [[noreturn]] void FailDiverged();

  Config config_;
  Context context_;
  MetricsLog log_;
  TensorBoardLog tensorboard_;
  std::deque<Pending> pending_;
  std::unique_ptr<Session> session_;
  // `run_` is declared after the session so that it is destroyed first, since a save may still be
  // copying the session's memory.
  RunManager run_;
  Checkpointer checkpointer_;
  Clock::time_point last_report_;
  std::optional<Error> bad_data_;
  DivergenceWatch watch_;
  // A micro-batch from the newest step that was not bad, on which weights are tested before a save.
  std::optional<MicroBatch> good_batch_;
};

}  // namespace shardkeep::train
