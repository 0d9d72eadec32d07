// Turns T5's tokenizer.json back into the file that SentencePiece reads, since transformers 5 saves
// only the tokenizer.json.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace shardkeep::train {

struct UnigramJson {
  std::string model;  // SentencePiece's file, which is a serialized ModelProto.
  std::map<std::string, int32_t, std::less<>> added_tokens;
};

// Converts `text`, the contents of a tokenizer.json. Throws Error, naming `origin`: kCorrupt for a
// malformed file, and kUnsupported for steps that T5's tokenizer does not have.
UnigramJson ReadUnigramJson(std::string_view text, const std::string& origin);

}  // namespace shardkeep::train
