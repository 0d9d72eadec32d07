// Reads torch_dist, the distributed format of Megatron-Core, which is built on DCP.
#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep::megatron {

// Opens the iteration at `path`. Throws Error (kUnsupported) if it has another backend, such as
// zarr.
SourcePtr OpenTorchDist(const std::string& path, const Context& context);

}  // namespace shardkeep::megatron
