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

// A training run on this job's ranks. The constructor and Fit are collective. Errors in the
// configuration, the data and checkpoints are the same on all ranks.
class Trainer {
 public:
  // Resumes the configured step, or the newest intact one in the run's directory, or else starts
  // from the configured model. What does not fit is refused before weights or data are read.
  Trainer(Config config, const Context& context);

  // Borrowed. Its hooks are called before those that log and save.
  void AddCallback(Callback& callback) { session_->strategy().AddCallback(callback); }

  // Trains up to the last step, `stop_after`, or the end of a step during which `should_stop` has
  // become true on any rank. That step is on disk on return. Call it once.
  //
  // Throws Error (kInvalidArgument) if the run diverges. Its last good step is then its newest.
  void Fit(const std::function<bool()>& should_stop = {});

  const Config& config() const { return config_; }
  const Session& session() const { return *session_; }
  std::string StepPath(int64_t step) const { return run_.StepPath(step); }
  // That training has waited for saves in this job.
  double checkpoint_seconds() const { return checkpointer_.lost_seconds(); }

 private:
  using Clock = std::chrono::steady_clock;

  // A step whose figures are on their way from the device.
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
  // After the session, whose memory a save may still be copying.
  RunManager run_;
  Checkpointer checkpointer_;
  Clock::time_point last_report_;
  std::optional<Error> bad_data_;
  DivergenceWatch watch_;
  std::optional<MicroBatch> good_batch_;  // From the newest step that was not bad.
};

}  // namespace shardkeep::train
