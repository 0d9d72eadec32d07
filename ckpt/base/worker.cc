#include "ckpt/base/worker.h"

#include <pthread.h>
#include <sched.h>

#include <utility>

namespace shardkeep {

Worker::Worker() : thread_([this] { Loop(); }) {
  // SCHED_BATCH gives the thread the same share of the processor as any other, but it does not
  // preempt others when it wakes. The threads that it starts inherit this.
  const sched_param parameters = {};
  pthread_setschedparam(thread_.native_handle(), SCHED_BATCH, &parameters);
  pthread_setname_np(thread_.native_handle(), "shardkeep");
}

Worker::~Worker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Worker::Start(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    task_ = std::move(task);
  }
  changed_.notify_one();
}

void Worker::Loop() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return task_ || stopping_; });
    if (!task_) return;
    const std::function<void()> task = std::exchange(task_, nullptr);
    lock.unlock();
    task();
  }
}

}  // namespace shardkeep
