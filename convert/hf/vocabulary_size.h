// The size of a model's vocabulary, in its tokenizer's files and in its config.json.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep {

struct TokenizerSize {
  int64_t tokens = 0;  // One more than the highest id. It is 0 without a tokenizer.
  // If false, only added tokens or nothing could be read, and `tokens` is a lower bound.
  bool is_exact = false;
};

// Reads the tokenizer's files that travel with `source`. A file that cannot be parsed says nothing.
TokenizerSize ReadTokenizerSize(const Source& source);

// Returns the text of a config.json with `tokens` as its vocab_size, and its keys in their order.
std::string WithConfigVocabulary(std::string_view text, int64_t tokens, const std::string& origin);

}  // namespace shardkeep
