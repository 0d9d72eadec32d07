// The steps of a run directory, whether Shardkeep, Megatron or DeepSpeed wrote it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// All entries are paths of the steps' directories.
struct RunSteps {
  // The step that the run stands for, even if it is damaged or missing. For Megatron and DeepSpeed
  // that is the one that the run names as its latest. Empty if no step stands out.
  std::string newest;
  std::vector<std::string> finished;    // Oldest first, including damaged ones and `newest`.
  std::vector<std::string> unfinished;  // Their saves are under way, or were killed.
  std::vector<std::string> abandoned;   // These finished steps after `newest` are abandoned.
  bool is_native = false;

  // Returns the finished steps that come after `newest`, or all of them if that is empty.
  std::vector<std::string> AfterNewest() const;
};

// Returns nothing if `path` is no run. Throws Error (kCorrupt) if the file that should name the
// latest step does not.
std::optional<RunSteps> FindRunSteps(FileSystem& fs, const std::string& path);

}  // namespace shardkeep
