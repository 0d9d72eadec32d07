#pragma once

#include <cstdint>
#include <memory>

#include "train/cpu/memory.h"

namespace shardkeep::train {

// Threads that share loops with their one caller, and sleep in between. They take no signals.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // The caller's among them.
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(i, scratch) for each i in [0, count), with the thread's own Scratch, just reset.
  // `cost` is roughly the elements that one call handles: a cheap loop wakes no thread. An
  // exception is rethrown here.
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
  std::unique_ptr<Workers> workers_;  // Started by the first loop that is worth it.
};

}  // namespace shardkeep::train
