#pragma once

#include <string>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// Removes the checkpoint in `directory`, stops the saves that are under way there, and removes the
// directory unless it holds other files. Wherever this is stopped, by a power cut too, what remains
// is the whole checkpoint or an unfinished save. It needs no free space; but if the disk refuses
// even a rename, the checkpoint looks damaged until its last shard is gone.
void RemoveCheckpoint(FileSystem& fs, const std::string& directory);

}  // namespace shardkeep
