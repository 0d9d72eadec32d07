#pragma once

#include <string>

#include "convert/ops/compare_paths.h"

namespace shardkeep {

// Compares the weights of the models at `a` and `b` and nothing else, through wrappers, ties, fused
// spellings and Megatron's names. The patterns of `selection` may fit the names as they are stored,
// or the model's own. Throws Error (kInvalidArgument) if it is not certain which tensors are a
// model's. Not collective.
PathComparison CompareWeights(const std::string& a, const std::string& b,
                              const Selection& selection, const Context& context = {},
                              const DiffOptions& options = {}, const std::string& rules_path = "");

}  // namespace shardkeep
