// The state dicts of apex's DistributedFusedAdam, inside a torch.save file.
#pragma once

#include <string>

#include "convert/containers/stored/assembly.h"
#include "convert/containers/torch/torch_file.h"

namespace shardkeep {

// If `value`, which stands under `name` in `file`, is such a state dict in the form that holds each
// rank's serialised buckets, adds by parameter what can be recovered from it, and returns true.
// The other form holds whole tensors, and needs no help.
bool AddApexState(Assembly& assembly, const std::string& name, const Value& value,
                  const TorchFile& file);

}  // namespace shardkeep
