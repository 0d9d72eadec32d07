// Reads Megatron's legacy layout, which has an mp_rank_* directory for each model-parallel rank.
#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep::megatron {

// Opens the iteration at `path`. Its tensors get the names and global shapes of torch_dist.
SourcePtr OpenLegacy(const std::string& path, const Context& context);

}  // namespace shardkeep::megatron
