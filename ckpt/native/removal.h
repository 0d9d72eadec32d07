#pragma once

#include <cstdint>
#include <string>

#include "ckpt/io/file_system.h"

namespace shardkeep {

enum class Removal : uint8_t {
  kUncommittedSaves,  // Saves that have not committed. A checkpoint stays, however new.
  kUnfinishedStep,    // Also the directory, unless it holds other files.
  kStep,              // Also the checkpoint.
};

// Stops the saves that are under way in `directory`, and removes what `removal` says. Wherever this
// is stopped, by a power cut too, what remains is the whole checkpoint or an unfinished save.
// Removing a step needs no free space; but if the disk refuses even a rename, the step looks
// damaged until its last shard is gone.
void RemoveSaves(FileSystem& fs, const std::string& directory, Removal removal);

}  // namespace shardkeep
