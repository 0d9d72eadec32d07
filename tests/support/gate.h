// Lets a test stop another thread at a chosen point.
#pragma once

#include <condition_variable>
#include <mutex>

namespace shardkeep::testing {

// Holds threads at a point until the test lets them go.
class Gate {
 public:
  void Pass() {
    std::unique_lock lock(mutex_);
    has_arrival_ = true;
    changed_.notify_all();
    changed_.wait(lock, [&] { return is_open_; });
  }

  void AwaitArrival() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return has_arrival_; });
  }

  void Open() {
    const std::lock_guard lock(mutex_);
    is_open_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool has_arrival_ = false;
  bool is_open_ = false;
};

}  // namespace shardkeep::testing
