#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace shardkeep {

// A thread for work in the background. Where the system allows, it does not take the processor
// from the thread that gives it work.
class Worker {
 public:
  Worker();
  ~Worker();  // Waits for the task.

  // The task before must have started. `task` must not throw.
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
