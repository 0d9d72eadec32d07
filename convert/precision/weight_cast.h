// Casts a model's weights as transformers would, and keeps its config.json in step.
#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Returns `source` with a config.json that names `dtype`, or `source` itself if it has no
// config.json.
SourcePtr WithConfigSaying(SourcePtr source, DType dtype);

// Returns `source` with its floating-point tensors in `dtype`, or in the dtype that transformers
// gives them when it loads the configured model in `dtype`. Optimizer state stays as it is, and so
// does a tensor that has a name that matches a pattern in `keep`.
//
// Throws Error (kInvalidArgument) if `keep` does not spare all quantized weights and their scales,
// or if one of its patterns matches nothing. A read of the result throws the same if a finite value
// would become infinite.
SourcePtr WithWeightsCast(const SourcePtr& source, DType dtype,
                          const std::vector<std::string>& keep, const Context& context);

}  // namespace shardkeep
