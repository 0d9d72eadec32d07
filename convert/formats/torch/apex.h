// Reads the state dicts of apex's DistributedFusedAdam inside a torch.save file.
#pragma once

#include <string>

#include "convert/containers/stored/assembly.h"
#include "convert/containers/torch/torch_file.h"

namespace shardkeep {

// Adds the optimizer state in `value` to `assembly` by parameter, and returns true, if `value` is
// apex's state dict in the form that holds each rank's buckets. `name` is the name of `value` in
// `file`. Returns false for anything else, including one rank's share, compressed buckets, and
// apex's other form, which holds whole tensors. Throws Error (kCorrupt) if the buckets are damaged.
bool AddApexState(Assembly& assembly, const std::string& name, const Value& value,
                  const TorchFile& file);

}  // namespace shardkeep
