// The state that an asynchronous save's thread shares with its handles.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "ckpt/base/error.h"
#include "ckpt/base/stopwatch.h"
#include "ckpt/dist/communicator.h"
#include "ckpt/save.h"

namespace shardkeep {

// Records how far an asynchronous save has come. The save's thread reports here, and any other
// thread may wait.
class SaveOutcome {
 public:
  // The caller counts as stalled from now on, and has already spent `earlier_seconds` on the save.
  SaveOutcome(std::string path, double earlier_seconds)
      : path_(std::move(path)), earlier_seconds_(earlier_seconds) {}

  const std::string& path() const { return path_; }

  // Records that the caller continues before the copy is made.
  void MarkReturned() {
    const std::lock_guard lock(mutex_);
    EndStall();
  }

  void MarkCopied() {
    const std::lock_guard lock(mutex_);
    EndStall();
    copied_ = true;
    changed_.notify_all();
  }

  // Adds the times to `sizes`, and makes that the report.
  void MarkSaved(const SaveReport& sizes) {
    const std::lock_guard lock(mutex_);
    report_ = {sizes.bytes, sizes.bytes_written, Seconds(), report_.stall_seconds};
  }

  // Returns the report, which is valid after MarkSaved.
  const SaveReport& report() const { return report_; }

  void End(std::optional<Error> error) {
    const std::lock_guard lock(mutex_);
    error_ = std::move(error);
    ended_ = true;
    changed_.notify_all();
  }

  // Waits until the tensors are copied, and returns true. Returns false if the save ended before it
  // came to the copy, which then happened on all ranks.
  bool AwaitCopy() {
    std::unique_lock lock(mutex_);
    if (!copied_ && !stalled_since_) stalled_since_ = Seconds();
    changed_.wait(lock, [&] { return copied_ || ended_; });
    return copied_;
  }

  const std::optional<Error>& AwaitEnd() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return ended_; });
    return error_;
  }

  bool EndsWithin(Timeout timeout) {
    constexpr Timeout kLongest = std::chrono::years(10);  // The clock's nanoseconds could overflow.
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, std::min(timeout, kLongest), [&] { return ended_; });
  }

  // Records that the caller is being told of the error. Returns true only the first time.
  bool Collect() { return !collected_.exchange(true); }

 private:
  double Seconds() const { return earlier_seconds_ + stopwatch_.seconds(); }

  void EndStall() {
    if (stalled_since_) report_.stall_seconds += Seconds() - *stalled_since_;
    stalled_since_.reset();
  }

  const std::string path_;
  const double earlier_seconds_;
  const Stopwatch stopwatch_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool copied_ = false;
  bool ended_ = false;
  std::optional<double> stalled_since_ = 0.0;
  SaveReport report_;
  std::optional<Error> error_;
  std::atomic<bool> collected_ = false;
};

}  // namespace shardkeep
