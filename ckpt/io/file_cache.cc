#include "ckpt/io/file_cache.h"

#include <algorithm>

namespace shardkeep {

std::shared_ptr<const ReadableFile> FileCache::Get(size_t file) {
  constexpr size_t kCapacity = 32;
  std::unique_lock lock(mutex_);
  const auto found =
      std::ranges::find_if(recent_, [&](const auto& entry) { return entry.first == file; });
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
    return found->second;
  }
  lock.unlock();  // Opening can be slow. Two threads that both open a file do no harm.
  std::shared_ptr<const ReadableFile> opened = open_(file);
  lock.lock();
  recent_.emplace_front(file, opened);
  if (recent_.size() > kCapacity) recent_.pop_back();
  return opened;
}

}  // namespace shardkeep
