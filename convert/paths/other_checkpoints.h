// Finds the checkpoints in a directory besides the one that the directory itself stands for, such
// as a Trainer's optimizer.pt, an adapter or a second set of weights.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ckpt/io/file_system.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// All names are relative to the directory.
struct OtherCheckpoints {
  // Files that are checkpoints by their contents or by their names, and directories that are
  // checkpoints or runs. The search does not go into those directories.
  std::vector<std::string> found;
  // Files of training state that hold no tensors, such as trainer_state.json.
  std::vector<std::string> records;
  // Directories that may not be listed.
  std::vector<std::string> unlistable;
  // The paths of files that are missing, cut off or malformed, each with a message.
  std::map<std::string, std::string> damage;
};

// Searches `directory` at any depth, except for hidden entries and the real paths in `seen`, to
// which it adds those of the directories that it finds. `own` is the checkpoint that the directory
// stands for, whose files are not listed again. It is null if there is none.
OtherCheckpoints FindOtherCheckpoints(FileSystem& fs, const std::string& directory,
                                      const Contents* own, std::set<std::string>& seen);

// Returns true if transformers' Trainer has written `directory`. A native checkpoint there is the
// training state of the model whose files lie beside it.
bool IsTrainersDirectory(FileSystem& fs, const std::string& directory);

// Returns true if `name`, in a Hugging Face model's directory, is a copy of the model's weights for
// another framework or an older loader.
bool IsCopyOfWeights(const std::string& name);

}  // namespace shardkeep
