// What the user may have meant by a path that is no checkpoint.
#pragma once

#include <optional>
#include <string>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// Returns true for the files in which transformers' Trainer and Accelerate keep training state.
bool IsTrainersStateName(const std::string& name);

// Returns true for the ".bin" files that those libraries write with torch.save.
bool IsTrainersTorchName(const std::string& name);

// The directory of the checkpoint that `path` lies inside, if there is one.
std::optional<std::string> FindEnclosing(FileSystem& fs, const std::string& path);

// Returns whether a format keeps the ranks' shares in folders of this name, such as "mp_rank_00".
bool IsRankFolderName(const std::string& name);

// Returns the checkpoint around `directory`, if that is a folder in which a format keeps the files
// of one rank or one parameter.
std::optional<std::string> FindOwnerOfRankFolder(FileSystem& fs, const std::string& directory);

// Throws Error, and names the checkpoints above or below the directory.
[[noreturn]] void FailNoCheckpoint(FileSystem& fs, const std::string& directory);

}  // namespace shardkeep
