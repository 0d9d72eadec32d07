// transformers 5 saves T5's tokenizer as a tokenizer.json alone. This turns that back into the file
// that SentencePiece reads.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace shardkeep::train {

struct UnigramJson {
  std::string model;  // A serialized ModelProto.
  std::map<std::string, int32_t, std::less<>> added_tokens;
};

// Throws Error, naming `origin`: kCorrupt for a malformed file, and kUnsupported for steps that
// T5's tokenizer does not have.
UnigramJson ReadUnigramJson(std::string_view text, const std::string& origin);

}  // namespace shardkeep::train
