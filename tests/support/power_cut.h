#pragma once

#include <functional>

#include "tests/support/memory_disk.h"

namespace shardkeep::testing {

// The disk with nothing that was not synced.
MemoryDisk OnlySynced(const MemoryDisk& disk);

// Visits what a power cut could leave of `disk`, some outcomes more than once. Of a few unsynced
// changes of names it tries every subset; of more, none, all, each alone, all but each, and seeded
// subsets. Each goes with the unsynced bytes lost, kept, zeroed and torn.
void ForEachPowerCut(const MemoryDisk& disk, const std::function<void(const MemoryDisk&)>& visit);

}  // namespace shardkeep::testing
