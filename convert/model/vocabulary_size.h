// The size of a model's vocabulary, by its tokenizer's files.
#pragma once

#include <cstdint>

#include "ckpt/model/source.h"

namespace shardkeep {

struct TokenizerSize {
  int64_t tokens = 0;  // One more than the highest id. It is 0 without a tokenizer.
  // If false, only added tokens or nothing could be read, and `tokens` is a lower bound.
  bool is_exact = false;
};

// Reads the tokenizer's files that travel with `source`. A file that cannot be parsed says nothing.
TokenizerSize ReadTokenizerSize(const Source& source);

}  // namespace shardkeep
