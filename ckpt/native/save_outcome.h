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
#include "ckpt/dist/communicator.h"

namespace shardkeep {

// How far an asynchronous save has come. Its thread reports here, and any other may wait.
class SaveOutcome {
 public:
  explicit SaveOutcome(std::string path) : path_(std::move(path)) {}

  const std::string& path() const { return path_; }

  void MarkCopied() {
    const std::lock_guard lock(mutex_);
    copied_ = true;
    changed_.notify_all();
  }

  void End(std::optional<Error> error) {
    const std::lock_guard lock(mutex_);
    error_ = std::move(error);
    ended_ = true;
    changed_.notify_all();
  }

  // False if the save ended before it came to the copy, which it then did on all ranks.
  bool AwaitCopy() {
    std::unique_lock lock(mutex_);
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

  // Notes that the caller is being told of the error. True the first time.
  bool Collect() { return !collected_.exchange(true); }

 private:
  const std::string path_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool copied_ = false;
  bool ended_ = false;
  std::optional<Error> error_;
  std::atomic<bool> collected_ = false;
};

}  // namespace shardkeep
