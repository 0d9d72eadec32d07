#include "train/data/tokenizer/added_tokens.h"

#include <algorithm>
#include <array>
#include <utility>

#include "train/data/tokenizer/pattern.h"
#include "train/data/utf8.h"

namespace shardkeep::train {
namespace {

// The characters that \w matches in Rust, which the tokenizers library is written in.
constexpr std::string_view kWordCharacter =
    R"([\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}\x{200C}\x{200D}\x{24B6}-\x{24E9})"
    R"(\x{1F130}-\x{1F149}\x{1F150}-\x{1F169}\x{1F170}-\x{1F189}])";

class AddedTokenStep final : public TokenizerStep {
 public:
  AddedTokenStep(std::vector<AddedToken> tokens, TokenizerStep& next, std::vector<int32_t>& ids)
      : tokens_(std::move(tokens)), next_(next), ids_(ids) {
    std::ranges::sort(tokens_, {}, &AddedToken::content);
    for (const AddedToken& token : tokens_) {
      may_begin_[static_cast<uint8_t>(token.content[0])] = true;
      longest_ = std::max(longest_, token.content.size());
      any_lstrip_ = any_lstrip_ || token.lstrip;
    }
  }

 private:
  size_t Consume(std::string_view text, bool ends_piece) override {
    // A token that begins before `limit` lies wholly within `text`, together with the character
    // that follows it.
    const size_t limit = text.size() - (ends_piece ? 0 : std::min(text.size(), longest_));
    while (searched_ < limit) {
      const AddedToken* token = LongestAt(text.substr(searched_));
      if (token == nullptr) {
        searched_ += CharacterAt(text, searched_).size();
      } else if (!Take(*token, text, ends_piece)) {
        break;
      }
    }
    if (ends_piece) {
      next_.Write(text.substr(passed_), true);
      searched_ = passed_ = 0;
      return text.size();
    }
    const size_t settled = any_lstrip_ ? SpaceBefore(text, searched_) : searched_;
    if (settled > passed_) {
      next_.Write(text.substr(passed_, settled - passed_), false);
      passed_ = settled;
    }
    // One character is held back, so that a `single_word` token can look at the character before
    // it.
    const size_t used = PreviousCharacter(text, std::min(searched_, passed_));
    searched_ -= used;
    passed_ -= used;
    return used;
  }

  // Emits `token`, which begins at `searched_`, unless it is a `single_word` inside a word. Returns
  // false if more text is needed to tell where it ends.
  bool Take(const AddedToken& token, std::string_view text, bool ends_piece) {
    const size_t end = searched_ + token.content.size();
    const bool is_in_word =
        token.single_word &&
        ((searched_ > 0 && Is(word_, text, PreviousCharacter(text, searched_))) ||
         (end < text.size() && Is(word_, text, end)));
    if (!is_in_word) {
      const size_t stop = token.rstrip ? SpaceAfter(text, std::max(end, passed_)) : end;
      if (stop == text.size() && !ends_piece) return false;
      const size_t start =
          token.lstrip ? std::max(passed_, SpaceBefore(text, searched_)) : searched_;
      next_.Write(text.substr(passed_, std::max(start, passed_) - passed_), true);
      if (start < stop) ids_.push_back(token.id);
      passed_ = stop;
    }
    // As in the tokenizers library, the search goes on inside the space that rstrip has taken.
    searched_ = end;
    return true;
  }

  const AddedToken* LongestAt(std::string_view text) const {
    if (!may_begin_[static_cast<uint8_t>(text[0])]) return nullptr;
    // The last token that sorts before the text is its longest prefix, or else shares that prefix,
    // so the search goes on with the part that they share.
    while (!text.empty()) {
      const auto after = std::ranges::upper_bound(tokens_, text, {}, [](const AddedToken& token) {
        return std::string_view(token.content);
      });
      if (after == tokens_.begin()) break;
      const AddedToken& token = *(after - 1);
      if (text.starts_with(token.content)) return &token;
      text = text.substr(0, std::ranges::mismatch(text, token.content).in1 - text.begin());
    }
    return nullptr;
  }

  static bool Is(Pattern& kind, std::string_view text, size_t at) {
    return kind.Find(CharacterAt(text, at), 0, false).found;
  }

  // Returns the offset at which the white space that ends at `at` begins, within the text that has
  // not been passed on.
  size_t SpaceBefore(std::string_view text, size_t at) {
    while (at > passed_ && Is(space_, text, PreviousCharacter(text, at))) {
      at = PreviousCharacter(text, at);
    }
    return at;
  }

  size_t SpaceAfter(std::string_view text, size_t at) {
    while (at < text.size() && Is(space_, text, at)) at += CharacterAt(text, at).size();
    return at;
  }

  std::vector<AddedToken> tokens_;  // The tokens, sorted by their content.
  std::array<bool, 256> may_begin_{};
  size_t longest_ = 0;
  bool any_lstrip_ = false;
  Pattern word_{kWordCharacter, ""};
  Pattern space_{R"(\s)", ""};
  // Two offsets into the text that Consume gets: how far it has been searched for tokens, and how
  // far it has been passed on.
  size_t searched_ = 0;
  size_t passed_ = 0;
  TokenizerStep& next_;
  std::vector<int32_t>& ids_;
};

}  // namespace

std::unique_ptr<TokenizerStep> MakeAddedTokenStep(std::vector<AddedToken> tokens,
                                                  TokenizerStep& next, std::vector<int32_t>& ids) {
  return std::make_unique<AddedTokenStep>(std::move(tokens), next, ids);
}

}  // namespace shardkeep::train
