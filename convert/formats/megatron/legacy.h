#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep::megatron {

// An iteration's directory of mp_rank_* directories, under the names and shapes of torch_dist.
SourcePtr OpenLegacy(const std::string& path, const Context& context);

}  // namespace shardkeep::megatron
