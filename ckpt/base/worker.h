// The background thread of asynchronous saves.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace shardkeep {

// Runs one task at a time on a thread of its own. Where the system allows, that thread does not
// preempt the thread that gives it work.
class Worker {
 public:
  Worker();
  ~Worker();  // The destructor waits for the task.

  // Hands `task`, which must not throw, to the thread. The previous task must have started.
  void Start(std::function<void()> task);

 private:
  void Loop();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::function<void()> task_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shardkeep
