#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "train/data/tokenizer/spec.h"
#include "train/data/tokenizer/step.h"

namespace shardkeep::train {

// Appends the id of each of `tokens` in the text to `ids`, the leftmost and then the longest, and
// passes on the pieces between them. Borrows `next` and `ids`.
std::unique_ptr<TokenizerStep> MakeAddedTokenStep(std::vector<AddedToken> tokens,
                                                  TokenizerStep& next, std::vector<int32_t>& ids);

}  // namespace shardkeep::train
