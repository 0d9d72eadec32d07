#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep::megatron {

// An iteration's directory in Megatron-Core's distributed format.
SourcePtr OpenTorchDist(const std::string& path, const Context& context);

}  // namespace shardkeep::megatron
