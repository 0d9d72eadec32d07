// The tokenizer of GPT-2 and Llama, for a text that may be too large to hold in memory.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "train/data/tokenizer/step.h"

namespace shardkeep::train {

// Encodes one text that comes in parts, by byte-level BPE. However the text is cut, the ids are
// those that Hugging Face's tokenizers library gives for the whole, with the special tokens that it
// adds.
class Tokenizer {
 public:
  // `json` is the contents of a tokenizer.json. Messages call that file `json_origin`, and the text
  // `text_origin`. Throws Error if the file is malformed, or uses anything that is not implemented.
  Tokenizer(std::string_view json, const std::string& json_origin, std::string text_origin);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  int32_t largest_id() const { return largest_id_; }

  // Add takes the next part of the text, which consists of whole UTF-8 characters, and Finish ends
  // the text. Both return the next ids, as far as no later text can change them. They throw Error
  // (kUnsupported) for a word of more than kMaxWordBytes.
  std::vector<int32_t> Add(std::string_view text) { return Write(text, false); }
  std::vector<int32_t> Finish() { return Write("", true); }

 private:
  std::vector<int32_t> Write(std::string_view text, bool is_last);

  std::string text_origin_;
  int32_t largest_id_ = 0;
  std::vector<int32_t> ids_;
  std::vector<int32_t> ids_after_;
  // The steps from last to first: each writes to the one before it.
  std::vector<std::unique_ptr<TokenizerStep>> steps_;
};

}  // namespace shardkeep::train
