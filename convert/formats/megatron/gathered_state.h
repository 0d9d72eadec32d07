#pragma once

#include "convert/containers/stored/assembly.h"
#include "convert/containers/torch/torch_file.h"
#include "convert/model/megatron/optimizer_keys.h"

namespace shardkeep::megatron {

// Adds as buckets what the distributed optimizer gathered from its data-parallel ranks, as in
// distrib_optim.pt. `state` is a part of `file`, and `group` says whose it is.
void AddGatheredState(Assembly& assembly, GroupKey group, const Value& state,
                      const TorchFile& file);

}  // namespace shardkeep::megatron
