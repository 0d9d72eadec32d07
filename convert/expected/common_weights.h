#pragma once

#include <utility>

#include "ckpt/model/source.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// Returns the weights of the models in two checkpoints under the same names, so that they can be
// compared through wrappers, ties and fused spellings. Neither result has any objects. Both sources
// have the names of transformers or of no library; `rules` may be null. Throws Error
// (kInvalidArgument) if either holds no weights, or it is not certain which tensors they are.
std::pair<SourcePtr, SourcePtr> CommonWeights(const SourcePtr& a, const SourcePtr& b,
                                              const Rules* rules);

}  // namespace shardkeep
