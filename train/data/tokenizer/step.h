// The tokenizer is a chain of steps. Each gets a series of pieces of text, and passes on finer
// ones, and the last turns words into ids. A piece may arrive in any number of parts.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shardkeep::train {

// The longest word that can be tokenized. BPE needs a word whole, and takes about 30 bytes of
// memory for each of its bytes.
inline constexpr size_t kMaxWordBytes = size_t{16} << 20;

class TokenizerStep {
 public:
  virtual ~TokenizerStep() = default;

  // Takes the next part of the current piece, which is its last part if `ends_piece` is set. `text`
  // consists of whole UTF-8 characters, and may be empty. Throws Error if more than kMaxWordBytes
  // would have to be held back. The error's message is only a clause, for the caller to complete.
  void Write(std::string_view text, bool ends_piece);

 protected:
  // Processes as much of `text` as no later text can affect, which is all of it if `ends_piece` is
  // set, and returns the number of bytes processed. The rest comes again at the start of the next
  // call's `text`.
  virtual size_t Consume(std::string_view text, bool ends_piece) = 0;

  static void RequireShort(std::string_view word);

 private:
  std::string held_;
  size_t retry_at_ = 0;
};

}  // namespace shardkeep::train
