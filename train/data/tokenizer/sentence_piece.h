// Tokenizes text for T5 with the SentencePiece library.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "train/data/dataset.h"

namespace sentencepiece {
class SentencePieceProcessor;
}

namespace shardkeep::train {

// T5's tokenizer. It gives the ids that transformers gives before it adds the end token.
class SentencePiece {
 public:
  // Loads SentencePiece's own file, or a tokenizer.json that was made from one. If SentencePiece's
  // file has no sentinels, up to 100 are added after its pieces, as far as `vocab_size` allows.
  // Throws Error: kCorrupt for a malformed file, and kUnsupported for another kind of tokenizer.
  SentencePiece(const TokenizerFile& file, int64_t vocab_size);
  ~SentencePiece();

  int32_t largest_id() const { return largest_id_; }
  // Returns the ids of <extra_id_0>, <extra_id_1> and so on.
  std::vector<int32_t> sentinels() const;

  // Returns the ids of `text`. A long text may be encoded in parts that are cut at any space or
  // line end, and gives the same ids.
  std::vector<int32_t> Encode(std::string_view text);

 private:
  void AddWord(std::string_view word, std::vector<int32_t>& ids);

  std::string origin_;
  std::unique_ptr<sentencepiece::SentencePieceProcessor> processor_;
  // The added tokens, which are found in the text before any others.
  std::map<std::string, int32_t, std::less<>> added_;
  int32_t largest_id_ = 0;
  std::unordered_map<std::string, std::vector<int>> known_words_;
};

}  // namespace shardkeep::train
