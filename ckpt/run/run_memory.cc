#include "ckpt/run/run_memory.h"

#include <algorithm>
#include <utility>

namespace shardkeep {

std::optional<RunMemory::Seen> RunMemory::Recall(int64_t step) const {
  const std::lock_guard lock(mutex_);
  const auto found = seen_.find(step);
  return found == seen_.end() ? std::nullopt : std::optional(found->second);
}

void RunMemory::Remember(int64_t step, Seen seen) {
  const std::lock_guard lock(mutex_);
  seen_[step] = seen;
}

void RunMemory::Forget(int64_t step) {
  const std::lock_guard lock(mutex_);
  seen_.erase(step);
  lists_.erase(step);
}

void RunMemory::Refresh(std::span<const int64_t> steps) {
  constexpr int kStepsInTurn = 8;
  const std::lock_guard lock(mutex_);
  const auto is_gone = [&](const auto& entry) {
    return !std::ranges::binary_search(steps, entry.first);
  };
  std::erase_if(seen_, is_gone);
  std::erase_if(lists_, is_gone);
  for (int i = 0; i < kStepsInTurn && !seen_.empty(); ++i) {
    auto next = seen_.lower_bound(next_in_turn_);
    if (next == seen_.end()) next = seen_.begin();
    next = seen_.erase(next);
    next_in_turn_ = next == seen_.end() ? 0 : next->first;
  }
}

std::optional<SavedSteps> RunMemory::RecallList(int64_t step, const FileInfo& manifest) const {
  const std::lock_guard lock(mutex_);
  const auto found = lists_.find(step);
  if (found == lists_.end()) return std::nullopt;
  const FileInfo& known = found->second.manifest;
  const bool is_same = known.IsSameVersion(manifest) && known.changed_ns == manifest.changed_ns &&
                       known.size_bytes == manifest.size_bytes;
  return is_same ? std::optional(found->second.saves) : std::nullopt;
}

void RunMemory::RememberList(int64_t step, const FileInfo& manifest, SavedSteps saves) {
  const std::lock_guard lock(mutex_);
  lists_[step] = {manifest, std::move(saves)};
  seen_.try_emplace(step, Seen::kWithManifest);
}

}  // namespace shardkeep
