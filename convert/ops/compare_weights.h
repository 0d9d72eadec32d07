// Compares only the weights of two models. This is what `shardkeep diff --weights` runs.
#pragma once

#include <string>

#include "convert/ops/compare_paths.h"

namespace shardkeep {

// Compares the weights of the models at `a` and `b`, and nothing else. It sees through the prefixes
// of wrappers, tied weights, fused tensors and Megatron's names. The patterns of `selection` may
// match either the stored names or the model's own. Throws Error (kInvalidArgument) if it is not
// certain which tensors are a model's weights. This call is not collective.
PathComparison CompareWeights(const std::string& a, const std::string& b,
                              const Selection& selection, const Context& context = {},
                              const DiffOptions& options = {}, const std::string& rules_path = "");

}  // namespace shardkeep
