// Reads the state that Megatron's distributed optimizer has gathered from its data-parallel ranks,
// as in distrib_optim.pt.
#pragma once

#include "convert/containers/stored/assembly.h"
#include "convert/containers/torch/torch_file.h"
#include "convert/model/megatron/optimizer_keys.h"

namespace shardkeep::megatron {

// Adds the flat buffers in `state`, a part of `file`, to `assembly` under the names of buckets.
// `group` says which optimizer and which model-parallel rank they belong to.
void AddGatheredState(Assembly& assembly, GroupKey group, const Value& state,
                      const TorchFile& file);

}  // namespace shardkeep::megatron
