#include "train/data/tokenizer/pre_tokenizer.h"

#include "train/data/tokenizer/pattern.h"

namespace shardkeep::train {
namespace {

class Splitter final : public TokenizerStep {
 public:
  Splitter(const PreTokenizerStep& step, const std::string& origin, TokenizerStep& next)
      : pattern_(step.pattern, origin),
        keeps_gaps_(step.kind == PreTokenizerStep::Kind::kIsolateMatches),
        next_(next) {}

 private:
  size_t Consume(std::string_view text, bool ends_piece) override {
    size_t at = 0;
    while (at < text.size()) {
      const Pattern::Match match = pattern_.Find(text, at, !ends_piece);
      PassGap(text.substr(at, match.begin - at), match.found || ends_piece);
      if (!match.found) return match.begin;
      next_.Write(text.substr(match.begin, match.end - match.begin), true);
      at = match.end;
    }
    PassGap("", ends_piece);
    return at;
  }

  void PassGap(std::string_view gap, bool ends_gap) {
    if (!keeps_gaps_ || (gap.empty() && !in_gap_)) return;
    next_.Write(gap, ends_gap);
    in_gap_ = !ends_gap;
  }

  Pattern pattern_;
  bool keeps_gaps_;
  bool in_gap_ = false;
  TokenizerStep& next_;
};

class PrefixSpace final : public TokenizerStep {
 public:
  explicit PrefixSpace(TokenizerStep& next) : next_(next) {}

 private:
  size_t Consume(std::string_view text, bool ends_piece) override {
    if (at_start_ && !text.empty() && text[0] != ' ') next_.Write(" ", false);
    at_start_ = ends_piece || (at_start_ && text.empty());
    next_.Write(text, ends_piece);
    return text.size();
  }

  bool at_start_ = true;
  TokenizerStep& next_;
};

}  // namespace

std::unique_ptr<TokenizerStep> MakePreTokenizer(const PreTokenizerStep& step,
                                                const std::string& origin, TokenizerStep& next) {
  if (step.kind == PreTokenizerStep::Kind::kAddPrefixSpace) {
    return std::make_unique<PrefixSpace>(next);
  }
  return std::make_unique<Splitter>(step, origin, next);
}

}  // namespace shardkeep::train
