// What a training state from DeepSpeed holds, whichever format it is stored in now.
#pragma once

#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep {

// If a sample of the master weights did not round to the weights when the checkpoint was opened,
// this entry of `Contents::metadata` holds a clause that says which.
inline constexpr std::string_view kMasterMismatchKey = "deepspeed.master_mismatch";

// Returns whether the tensors are the unjoined slices of model-parallel ranks.
bool HasModelParallelSlices(const Source& source);

}  // namespace shardkeep
