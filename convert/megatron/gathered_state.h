#pragma once

#include "convert/megatron/optimizer_keys.h"
#include "convert/stored/assembly.h"
#include "convert/torch/torch_file.h"

namespace shardkeep::megatron {

// Adds as buckets what the distributed optimizer gathered from its data-parallel ranks, as in
// distrib_optim.pt. `state` is a part of `file`, and `group` says whose it is.
void AddGatheredState(Assembly& assembly, GroupKey group, const Value& state,
                      const TorchFile& file);

}  // namespace shardkeep::megatron
