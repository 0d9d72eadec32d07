// Helpers for network file systems, where each call takes a round trip and other hosts' files
// appear late.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace shardkeep {

// Calls `task(i)` for each i in [0, file_count), as ParallelFor does. Many files get several
// threads, so that the round trips overlap; a few are handled in order by the caller's thread.
void ForEachFile(int64_t file_count, const std::function<void(int64_t)>& task);

// Repeats `look`, with growing pauses, until it returns true. Gives up and returns false after two
// minutes, or after half of `timeout` if that is sooner, so that other ranks are still waiting to
// hear the reason.
bool AwaitVisible(std::chrono::milliseconds timeout, const std::function<bool()>& look);

}  // namespace shardkeep
