// Reads the size of a model's vocabulary from its tokenizer's files.
#pragma once

#include <cstdint>

#include "ckpt/model/source.h"

namespace shardkeep {

struct TokenizerSize {
  int64_t tokens = 0;  // One more than the highest id. It is 0 without a tokenizer.
  // If false, only added tokens or nothing could be read, and `tokens` is a lower bound.
  bool is_exact = false;
};

// Returns the size that the tokenizer's side files in `source` give. A file that cannot be parsed
// is ignored.
TokenizerSize ReadTokenizerSize(const Source& source);

}  // namespace shardkeep
