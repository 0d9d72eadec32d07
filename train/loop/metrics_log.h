// The callback that writes a run's metrics.jsonl, and locks the run's directory.
#pragma once

#include <cstdint>
#include <string>

#include "ckpt/context.h"
#include "train/strategy/callback.h"

namespace shardkeep::train {

// Writes one line of metrics.jsonl for each step, on rank 0. It locks the file, if the file system
// has locks, so that two jobs do not train in one directory. FileSystem cannot append or lock, so
// this class uses the operating system's files. All ranks must call the constructor, ContinueAfter,
// FinishGoingBack and OnStepEnd together.
class MetricsLog final : public Callback {
 public:
  // Creates `directory` and the log if need be. If the log is still empty at the end, the
  // destructor removes it, and the directory too if that is new and empty. Throws Error
  // (kAlreadyExists) if another job holds the lock.
  MetricsLog(const std::string& directory, const Context& context);
  MetricsLog(const MetricsLog&) = delete;
  MetricsLog& operator=(const MetricsLog&) = delete;
  ~MetricsLog() override;

  // Drops the lines of steps after `step`, which will be taken again, and a line that a kill has
  // cut off. A job that `goes_back` to an earlier step leaves the log alone until it calls
  // FinishGoingBack. Throws Error (kAlreadyExists) if `step` is 0 and another program wrote the
  // log.
  void ContinueAfter(int64_t step, bool goes_back);

  bool is_going_back() const { return is_going_back_; }

  // Moves the lines of the abandoned steps to metrics.abandoned.jsonl, and writes the lines that
  // were held back. Call it once the save that abandons those steps has committed.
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
