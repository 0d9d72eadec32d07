// The threads over which the CPU back end spreads its loops.
#pragma once

#include <cstdint>
#include <memory>

#include "train/cpu/memory.h"

namespace shardkeep::train {

// Runs parallel loops for one calling thread, which takes part in the work. The other threads sleep
// between loops, and take no signals.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // `threads` includes the calling thread.
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(i, scratch) for each i in [0, count), and returns when all calls have ended.
  // `scratch` is the running thread's own, and has just been reset. `cost` is roughly the number of
  // elements that one call handles: a cheap loop wakes no thread. Rethrows an exception that `body`
  // throws.
  template <typename Body>
  void ForEach(int64_t count, int64_t cost, const Body& body) {
    Run(count, cost, &body, [](const void* context, int64_t i, Scratch& scratch) {
      (*static_cast<const Body*>(context))(i, scratch);
    });
  }

 private:
  using Call = void (*)(const void* context, int64_t i, Scratch& scratch);
  class Workers;

  void Run(int64_t count, int64_t cost, const void* context, Call call);

  int threads_;
  Scratch scratch_;
  // The other threads. They are started by the first loop that is large enough.
  std::unique_ptr<Workers> workers_;
};

}  // namespace shardkeep::train
