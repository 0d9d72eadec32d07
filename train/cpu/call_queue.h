// A queue that runs blocking calls in the background, which is how the CPU's collectives overlap
// with computation.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace shardkeep::train {

// Runs calls one at a time, in order. A call runs on the queue's own thread, which takes no
// signals, or on the thread that awaits it if that thread comes first. No call runs after one has
// thrown.
class CallQueue {
 public:
  // `interrupt` must make a running call end soon. The destructor calls it if any call is
  // unfinished.
  explicit CallQueue(std::function<void()> interrupt);
  ~CallQueue();  // Abandons the calls that have not ended. No call runs afterwards.

  // Queues `call`, and returns its ticket for Await. Tickets count from 1.
  int64_t Push(std::function<void()> call);

  // Waits until the call with `ticket` has run. Rethrows what it or an earlier call threw.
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
  std::deque<std::function<void()>> calls_;  // The calls that have not started.
  int64_t pushed_ = 0;
  int64_t finished_ = 0;
  bool is_running_ = false;
  bool is_stopping_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace shardkeep::train
