// The tokenizer's steps that split text into words, or put a space in front of it.
#pragma once

#include <memory>
#include <string>

#include "train/data/tokenizer/spec.h"
#include "train/data/tokenizer/step.h"

namespace shardkeep::train {

// Returns the step that `step` describes. It writes to `next`, which it borrows. Throws Error
// (kUnsupported), naming `origin`, for a pattern that it cannot run.
std::unique_ptr<TokenizerStep> MakePreTokenizer(const PreTokenizerStep& step,
                                                const std::string& origin, TokenizerStep& next);

}  // namespace shardkeep::train
