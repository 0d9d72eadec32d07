// How a pipeline cuts a transformer. Pure planning.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "ckpt/base/bytes.h"
#include "train/model/spec.h"

namespace shardkeep::train {

// Blocks of one stack. Its embedding comes with the first block, and its norm with the last.
struct BlockRange {
  size_t stack = 0;
  Range blocks;
};

// The stretches of each of `count` parts, or no parts if that many do not divide the model. Unless
// there is one part, an encoder and a decoder each have parts of their own, as evenly as can be.
std::vector<std::vector<BlockRange>> CutIntoParts(const TransformerSpec& spec, int64_t count);

// The weights that more than one of a pipeline's stages uses, and those stages.
std::map<std::string, std::set<int>> WeightsTiedAcrossStages(const TransformerSpec& spec,
                                                             const Parallelism& sizes);

}  // namespace shardkeep::train
