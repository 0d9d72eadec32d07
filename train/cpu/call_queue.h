#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace shardkeep::train {

// Runs calls one at a time, in order: on a thread of its own that takes no signals, or on the
// thread that awaits them if that comes first. None runs after one has thrown.
class CallQueue {
 public:
  // `interrupt` makes a running call end soon. It is called when calls are given up.
  explicit CallQueue(std::function<void()> interrupt);
  ~CallQueue();  // Gives up the calls that have not ended. None runs afterwards.

  // Tickets count from 1.
  int64_t Push(std::function<void()> call);

  // Throws what this call threw, or one before it.
  void Await(int64_t ticket);

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool CanStart() const { return !calls_.empty() && !is_running_ && !failure_; }
  void RunNext(Lock& lock);
  void Loop();

  std::function<void()> interrupt_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable call_ended_;
  std::deque<std::function<void()>> calls_;  // Not started.
  int64_t pushed_ = 0;
  int64_t finished_ = 0;
  bool is_running_ = false;
  bool is_stopping_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace shardkeep::train
