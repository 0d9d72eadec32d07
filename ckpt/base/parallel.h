// Runs a loop on several threads.
#pragma once

#include <cstdint>
#include <functional>

namespace shardkeep {

// Returns `requested` if it is positive. Otherwise returns enough threads to keep a disk's queue
// full, even on a machine with fewer cores than that.
int ResolveThreads(int requested);

// Calls `task(i)` for each i in [0, count), started in ascending order on up to `threads` threads,
// the caller's among them. After an exception no more tasks start, and it is rethrown here.
void ParallelFor(int64_t count, int threads, const std::function<void(int64_t)>& task);

}  // namespace shardkeep
