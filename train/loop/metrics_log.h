#pragma once

#include <cstdint>
#include <functional>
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
  void ContinueAfter(int64_t step);

  void OnMetrics(const StepMetrics& metrics) override;
  void OnStepEnd(const StepEnd& end) override;

 private:
  void OnRoot(const std::function<void()>& action) const;
  void OpenAndLock();
  [[noreturn]] void FailTo(const char* verb) const;

  std::string path_;
  Context context_;
  int file_ = -1;
  bool made_directory_ = false;
  std::string unwritten_;
};

}  // namespace shardkeep::train
