// Reports the progress of an operation that runs on several threads.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <utility>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Sums the work of several threads for a ProgressCallback, which may be empty.
class ProgressMeter {
 public:
  ProgressMeter(ProgressCallback callback, int64_t total_bytes)
      : callback_(std::move(callback)), total_bytes_(total_bytes) {}

  void Add(int64_t bytes) {
    if (!callback_) return;
    const std::lock_guard lock(mutex_);
    done_bytes_ += bytes;
    callback_(done_bytes_, total_bytes_);
  }

 private:
  ProgressCallback callback_;
  int64_t total_bytes_;
  int64_t done_bytes_ = 0;
  std::mutex mutex_;
};

}  // namespace shardkeep
