// Helpers for network file systems, where each call takes a round trip and other hosts' files
// appear late.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace shardkeep {

// Returns how many files this process may have open.
int64_t DescriptorLimit();

// Returns how many files one reader should keep open. It leaves most of DescriptorLimit() to other
// readers, to the output and to the program.
int OpenFilesPerReader();

// Returns how many calls are worth having in flight together. The threads that make them mostly
// wait, so their number does not depend on the cores.
int WaitingThreads();

// Calls `task(i)` for each i in [0, file_count). Many files get up to WaitingThreads(), so that the
// round trips overlap. A few files, and those of a call from within such a task, are handled in
// order by the caller's thread. If tasks throw, it rethrows the exception of the lowest i.
void ForEachFile(int64_t file_count, const std::function<void(int64_t)>& task);

// Repeats `look`, with growing pauses, until it returns true. Gives up and returns false after two
// minutes, or after half of `timeout` if that is sooner, so that other ranks are still waiting to
// hear the reason.
bool AwaitVisible(std::chrono::milliseconds timeout, const std::function<bool()>& look);

}  // namespace shardkeep
