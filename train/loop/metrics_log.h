#pragma once

#include <cstdint>
#include <string>

#include "ckpt/context.h"
#include "train/strategy/callback.h"

namespace shardkeep::train {

// A run's metrics.jsonl, which rank 0 writes, with one line for each step. Whoever has it open has
// locked the run, so that two jobs do not train in one directory. FileSystem cannot append or lock,
// so this uses the operating system's files. All but OnMetrics is collective.
class MetricsLog final : public Callback {
 public:
  // Creates the directory and the log if need be. If the log is still empty at the end, both go.
  MetricsLog(const std::string& directory, const Context& context);
  MetricsLog(const MetricsLog&) = delete;
  MetricsLog& operator=(const MetricsLog&) = delete;
  ~MetricsLog() override;

  // Drops the lines of later steps, which will be taken again, and one that a kill has cut off.
  // A job that `goes_back` leaves the log alone until it calls FinishGoingBack.
  void ContinueAfter(int64_t step, bool goes_back);

  bool is_going_back() const { return is_going_back_; }

  // Collective. Call it once the save that abandons the later steps has committed. It moves their
  // lines to metrics.abandoned.jsonl, and writes the lines that were held back.
  void FinishGoingBack();

  void OnMetrics(const StepMetrics& metrics) override;
  void OnStepEnd(const StepEnd& end) override;

 private:
  void OpenAndLock();
  void MoveAbandonedLines() const;
  [[noreturn]] void FailTo(const char* verb) const;

  std::string path_;
  Context context_;
  int file_ = -1;
  bool made_directory_ = false;
  std::string unwritten_;
  bool is_going_back_ = false;
  int64_t bytes_before_abandoned_ = 0;
};

}  // namespace shardkeep::train
