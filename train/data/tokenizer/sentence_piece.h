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

// T5's tokenizer, with the ids that transformers gives before it adds the end token.
class SentencePiece {
 public:
  // From SentencePiece's own file, or a tokenizer.json that was made of one. The former has no
  // sentinels, so up to 100 follow its pieces, as far as `vocab_size` goes. Throws Error: kCorrupt
  // for a malformed file, and kUnsupported for another kind of tokenizer.
  SentencePiece(const TokenizerFile& file, int64_t vocab_size);
  ~SentencePiece();

  int32_t largest_id() const { return largest_id_; }
  // <extra_id_0>, <extra_id_1> and so on.
  std::vector<int32_t> sentinels() const;

  // A text may be cut at any space or line end, and gives the same ids.
  std::vector<int32_t> Encode(std::string_view text);

 private:
  void AddWord(std::string_view word, std::vector<int32_t>& ids);

  std::string origin_;
  std::unique_ptr<sentencepiece::SentencePieceProcessor> processor_;
  std::map<std::string, int32_t, std::less<>> added_;  // Tokens that are found before any others.
  int32_t largest_id_ = 0;
  std::unordered_map<std::string, std::vector<int>> known_words_;
};

}  // namespace shardkeep::train
