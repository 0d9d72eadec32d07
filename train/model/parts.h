// Plans how pipeline parallelism cuts a transformer into parts. Nothing here touches a device.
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

// Consecutive blocks of one stack. The stack's embedding goes with its first block, and its final
// norm with its last.
struct BlockRange {
  size_t stack = 0;
  Range blocks;
};

// Cuts the model into `count` parts, and returns the blocks of each. Returns no parts if `count`
// does not divide the model. Unless there is only one part, an encoder and a decoder each have
// parts of their own. A stack's parts are equal, and the largest part is as small as it can be.
std::vector<std::vector<BlockRange>> CutIntoParts(const TransformerSpec& spec, int64_t count);

// Returns each weight that more than one pipeline stage uses, with the stages that use it.
std::map<std::string, std::set<int>> WeightsTiedAcrossStages(const TransformerSpec& spec,
                                                             const Parallelism& sizes);

}  // namespace shardkeep::train
