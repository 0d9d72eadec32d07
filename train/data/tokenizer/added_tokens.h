// The tokenizer's step that finds added tokens, such as "<|endoftext|>", in the text.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "train/data/tokenizer/spec.h"
#include "train/data/tokenizer/step.h"

namespace shardkeep::train {

// Returns a step that appends to `ids` the id of each of `tokens` in the text, preferring the
// leftmost and then the longest match. It passes the pieces between them on to `next`. The step
// borrows `next` and `ids`.
std::unique_ptr<TokenizerStep> MakeAddedTokenStep(std::vector<AddedToken> tokens,
                                                  TokenizerStep& next, std::vector<int32_t>& ids);

}  // namespace shardkeep::train
