// The tokenizer's last step, which turns words into ids by byte-pair encoding.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "train/data/tokenizer/spec.h"
#include "train/data/tokenizer/step.h"

namespace shardkeep::train {

// Returns a step that takes each piece of text as one word, and appends its tokens to `ids`, which
// it borrows. A word of n bytes takes time in proportion to n log n.
std::unique_ptr<TokenizerStep> MakeBpeStep(BpeSpec spec, std::vector<int32_t>& ids);

}  // namespace shardkeep::train
