// Removes a checkpoint, or what unfinished saves have left, safely against crashes.
#pragma once

#include <cstdint>
#include <string>

#include "ckpt/io/file_system.h"

namespace shardkeep {

enum class Removal : uint8_t {
  kUncommittedSaves,  // Removes saves that have not committed. A checkpoint stays, however new.
  kUnfinishedStep,    // Removes uncommitted saves, and the directory unless it holds other files.
  // Removes the checkpoint, uncommitted saves, and the directory unless it holds other files.
  kStep,
};

// Stops the saves that are under way in `directory`, and removes what `removal` says. If it is
// interrupted, even by a power cut, what remains is the whole checkpoint or an unfinished save.
// Removing a step needs no free space; but if the disk refuses even a rename, the step looks
// damaged until its last shard is gone.
void RemoveSaves(FileSystem& fs, const std::string& directory, Removal removal);

}  // namespace shardkeep
