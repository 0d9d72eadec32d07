#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "train/data/tokenizer/step.h"

namespace shardkeep::train {

// Byte-level BPE of one text that comes in parts. However it is cut, the ids are those that Hugging
// Face's tokenizers library gives for the whole, with the special tokens that it adds.
class Tokenizer {
 public:
  // `json` is the content of a tokenizer.json; the origins are for messages. Throws Error for a
  // file that is malformed, or uses anything that is not implemented.
  Tokenizer(std::string_view json, const std::string& json_origin, std::string text_origin);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  int32_t largest_id() const { return largest_id_; }

  // Both return the next ids, as far as they are certain. `text` is whole characters of UTF-8.
  // They throw Error (kUnsupported) for a word of more than kMaxWordBytes.
  std::vector<int32_t> Add(std::string_view text) { return Write(text, false); }
  std::vector<int32_t> Finish() { return Write("", true); }

 private:
  std::vector<int32_t> Write(std::string_view text, bool is_last);

  std::string text_origin_;
  int32_t largest_id_ = 0;
  std::vector<int32_t> ids_;
  std::vector<int32_t> ids_after_;
  std::vector<std::unique_ptr<TokenizerStep>> steps_;  // Each writes to the one before it.
};

}  // namespace shardkeep::train
