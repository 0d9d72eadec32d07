#pragma once

#include <memory>
#include <string>

#include "train/data/tokenizer/spec.h"
#include "train/data/tokenizer/step.h"

namespace shardkeep::train {

// Borrows `next`. Throws Error (kUnsupported), naming `origin`, for a pattern that it cannot run.
std::unique_ptr<TokenizerStep> MakePreTokenizer(const PreTokenizerStep& step,
                                                const std::string& origin, TokenizerStep& next);

}  // namespace shardkeep::train
