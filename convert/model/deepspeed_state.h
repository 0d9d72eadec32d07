// Facts about a training state from DeepSpeed, whichever format it is stored in now.
#pragma once

#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep {

// If a sample of the master weights did not round to the weights when the checkpoint was opened,
// this entry of `Contents::metadata` holds a clause that says which.
inline constexpr std::string_view kMasterMismatchKey = "deepspeed.master_mismatch";

// Returns whether `source` holds the slices of model-parallel ranks, which have not been joined.
bool HasModelParallelSlices(const Source& source);

}  // namespace shardkeep
