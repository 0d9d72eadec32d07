// Lines up the weights of two checkpoints, so that their models can be compared.
#pragma once

#include <set>
#include <string>

#include "ckpt/model/source.h"
#include "convert/rules/rules.h"

namespace shardkeep {

struct WeightsToCompare {
  SourcePtr a;
  SourcePtr b;
  // The names of the tensors, in either checkpoint, that are not its model's.
  std::set<std::string> others;
};

// Returns the weights of the models in two checkpoints under the same names, so that they can be
// compared through wrappers, ties and fused spellings. Neither result has any objects. Both sources
// have the names of transformers or of no library; `rules` may be null. Throws Error
// (kInvalidArgument) if either holds no weights, or it is not certain which tensors they are.
WeightsToCompare CommonWeights(const SourcePtr& a, const SourcePtr& b, const Rules* rules);

}  // namespace shardkeep
