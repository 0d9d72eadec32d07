#include "ckpt/io/file_cache.h"

#include <algorithm>
#include <exception>

#include "ckpt/io/network.h"

namespace shardkeep {
namespace {

thread_local FileCache::Visit* current_visit = nullptr;

}  // namespace

FileCache::Visit::Visit(size_t most_files)
    : most_files_(most_files), outer_(std::exchange(current_visit, this)) {}

FileCache::Visit::~Visit() { current_visit = outer_; }

FileCache::FileCache(Opener open) : open_(std::move(open)), capacity_(OpenFilesPerReader()) {}

FileCache::~FileCache() {
  try {
    std::vector files(std::make_move_iterator(recent_.begin()),
                      std::make_move_iterator(recent_.end()));
    ForEachFile(std::ssize(files), [&](int64_t i) { files[i].reset(); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they close one by one then.
  }
}

std::shared_ptr<const ReadableFile> FileCache::FindOrOpen(size_t file) {
  std::unique_lock lock(mutex_);
  Slot& slot = slots_[file];
  lock.unlock();
  const std::lock_guard opening(slot.mutex);
  std::shared_ptr<const ReadableFile> found = slot.file.lock();
  if (!found) slot.file = found = open_(file);
  return found;
}

std::shared_ptr<const ReadableFile> FileCache::Get(size_t file) {
  std::shared_ptr<const ReadableFile> found = FindOrOpen(file);
  if (Visit* visit = current_visit; visit != nullptr && visit->files_.size() < visit->most_files_ &&
                                    std::ranges::count(visit->files_, found) == 0) {
    visit->files_.push_back(found);
  }
  std::shared_ptr<const ReadableFile> evicted;  // Closing can be slow, so it follows the unlock.
  const std::lock_guard lock(mutex_);
  if (const auto place = std::ranges::find(recent_, found); place != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, place);
    return found;
  }
  recent_.push_front(found);
  if (recent_.size() > capacity_) {
    evicted = std::move(recent_.back());
    recent_.pop_back();
  }
  return found;
}

}  // namespace shardkeep
