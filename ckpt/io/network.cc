#include "ckpt/io/network.h"

#include <algorithm>
#include <thread>

#include "ckpt/base/parallel.h"

namespace shardkeep {

void ForEachFile(int64_t file_count, const std::function<void(int64_t)>& task) {
  constexpr int64_t kFilesPerThread = 64;
  constexpr int64_t kMostThreads = 16;
  const int64_t threads = std::clamp<int64_t>(file_count / kFilesPerThread, 1, kMostThreads);
  ParallelFor(file_count, static_cast<int>(threads), task);
}

bool AwaitVisible(std::chrono::milliseconds timeout, const std::function<bool()>& look) {
  using std::chrono::milliseconds;
  // Two minutes is twice the longest time that NFS caches a directory by default.
  constexpr milliseconds kLongestDelay = std::chrono::minutes(2);
  const auto deadline = std::chrono::steady_clock::now() + std::min(timeout / 2, kLongestDelay);
  for (milliseconds pause(1); !look(); pause = std::min(2 * pause, milliseconds(500))) {
    if (std::chrono::steady_clock::now() + pause >= deadline) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

}  // namespace shardkeep
