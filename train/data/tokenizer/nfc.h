// The tokenizer's step that normalizes Unicode text.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "train/data/tokenizer/step.h"

namespace shardkeep::train {

// Returns `text` in Normalization Form C as the tokenizers library computes it, which is with
// Unicode 9's tables.
std::string ToNfc(std::string_view text);

// Returns a step that normalizes text with ToNfc and passes it on to `next`, which it borrows.
std::unique_ptr<TokenizerStep> MakeNfcStep(TokenizerStep& next);

}  // namespace shardkeep::train
