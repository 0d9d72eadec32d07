// Decides what an overwrite does to a run that another tool wrote, such as Megatron or DeepSpeed.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "convert/formats/driver.h"

namespace shardkeep {

// How a format lays out a run.
struct RunLayout {
  bool is_one_step = false;  // The directory that is to be overwritten is a step, and not a run.
  bool has_side_files_at_top = false;  // The side files lie beside the steps, and not in them.
  // Returns whether an entry of a step's directory belongs to the checkpoint there.
  std::function<bool(const std::string& name)> is_checkpoint_entry;
};

// Returns the entries of a run that the new files take the place of. The run's other steps stay.
// Throws Error (kAlreadyExists) if the directory is only one step, or if a step that would be
// replaced holds anything but a checkpoint.
OwnedFiles ReplacedStep(const OverwriteRequest& request, const RunLayout& layout);

}  // namespace shardkeep
