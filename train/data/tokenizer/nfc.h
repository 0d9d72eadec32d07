#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "train/data/tokenizer/step.h"

namespace shardkeep::train {

// Normalization Form C as the tokenizers library computes it, which is with Unicode 9's tables.
std::string ToNfc(std::string_view text);

// Borrows `next`.
std::unique_ptr<TokenizerStep> MakeNfcStep(TokenizerStep& next);

}  // namespace shardkeep::train
