// The tokenizer is a chain of stages. Each gets a series of pieces of text, and passes on finer
// ones; the last turns words into ids. A piece may arrive in any number of parts.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shardkeep::train {

// BPE needs a word whole, and about 30 bytes of memory for each of its own.
inline constexpr size_t kMaxWordBytes = size_t{16} << 20;

class TokenizerStep {
 public:
  virtual ~TokenizerStep() = default;

  // `text` is whole characters of UTF-8, maybe none. Throws Error, with a clause for a message, if
  // more than kMaxWordBytes would have to be held back.
  void Write(std::string_view text, bool ends_piece);

 protected:
  // Deals with as much of `text` as no later text can affect, which is all if `ends_piece`, and
  // returns its length. The rest comes again, at the start of the next call's `text`.
  virtual size_t Consume(std::string_view text, bool ends_piece) = 0;

  static void RequireShort(std::string_view word);

 private:
  std::string held_;
  size_t retry_at_ = 0;
};

}  // namespace shardkeep::train
