// Enumerates what a power cut could leave of a MemoryDisk.
#pragma once

#include <functional>

#include "tests/support/memory_disk.h"

namespace shardkeep::testing {

// Returns `disk` without anything that was not synced.
MemoryDisk OnlySynced(const MemoryDisk& disk);

// Calls `visit` with what a power cut could leave of `disk`, with some outcomes more than once. If
// there are only a few unsynced changes of names, it tries every subset. Otherwise it tries none,
// all, each alone, all but each, and seeded subsets. It tries each subset with the unsynced bytes
// lost, kept, zeroed and torn.
void ForEachPowerCut(const MemoryDisk& disk, const std::function<void(const MemoryDisk&)>& visit);

}  // namespace shardkeep::testing
