#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Returns `source` with a configuration that names `dtype`, if it has a configuration.
SourcePtr WithConfigSaying(SourcePtr source, DType dtype);

// Returns `source` with its weights in `dtype`, except for those that match a pattern in `keep`.
SourcePtr WithWeightsCast(SourcePtr source, DType dtype, const std::vector<std::string>& keep,
                          Context context);

}  // namespace shardkeep
