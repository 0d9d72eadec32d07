#include "train/data/tokenizer/step.h"

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "train/data/utf8.h"

namespace shardkeep::train {

void TokenizerStep::Write(std::string_view text, bool ends_piece) {
  if (held_.empty()) {
    const size_t used = Consume(text, ends_piece);
    if (used == text.size()) return;
    held_ = text.substr(used);
  } else {
    held_ += text;
    if (!ends_piece && held_.size() < retry_at_) return;
    held_.erase(0, Consume(held_, ends_piece));
  }
  RequireShort(held_);
  // Held text is tried again only when it has doubled, which keeps the time for a huge word linear.
  retry_at_ = 2 * held_.size();
}

void TokenizerStep::RequireShort(std::string_view word) {
  if (word.size() <= kMaxWordBytes) return;
  Fail(ErrorKind::kUnsupported, "the word that begins with {} is longer than {}",
       Quoted(word.substr(0, PreviousCharacter(word, 21))), FormatBytes(kMaxWordBytes));
}

}  // namespace shardkeep::train
