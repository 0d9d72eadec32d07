#include "train/data/tokenizer/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "train/data/utf8.h"

namespace shardkeep::train {
namespace {

struct CodeRange {
  char32_t first;
  char32_t last;
};

// These characters must not move or combine, though utf8proc would have them do so. They are those
// that came after Unicode 9, and U+11A7, which some versions of utf8proc take for a final consonant
// of Hangul.
constexpr auto kInert = std::to_array<CodeRange>({
    {0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},
    {0x1715, 0x1715},   {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},
    {0x105C0, 0x105FF}, {0x10D00, 0x10FFF}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
    {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x11AAF}, {0x11D00, 0x11FFF},
    {0x16100, 0x1613F}, {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1}, {0x1E030, 0x1E7FF},
});

bool IsInert(char32_t code) {
  const auto range = std::ranges::lower_bound(kInert, code, {}, &CodeRange::last);
  return range != kInert.end() && range->first <= code;
}

int CombiningClass(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

// Returns whether the character `code` may combine with the preceding characters, or be reordered
// with them.
bool MayJoin(char32_t code) {
  if (code < 0x300) return false;
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
         (code >= 0x1160 && code <= 0x11FF);
}

// Composes the decomposed characters in `codes`, appends them to `out`, and clears `codes`. It does
// not use utf8proc_map, which would sort a sequence of marks in quadratic time.
void Compose(std::vector<utf8proc_int32_t>& codes, std::string& out) {
  if (codes.empty()) return;
  const auto is_mark = [](utf8proc_int32_t code) { return CombiningClass(code) != 0; };
  for (auto at = codes.begin(); at != codes.end();) {
    const auto marks = std::find_if(at, codes.end(), is_mark);
    at = std::find_if_not(marks, codes.end(), is_mark);
    if (at - marks > 1) std::ranges::stable_sort(marks, at, {}, CombiningClass);
  }
  const auto count = std::ssize(codes);
  codes.push_back(0);  // utf8proc_reencode needs room for a terminator.
  const utf8proc_ssize_t size_bytes = utf8proc_reencode(
      codes.data(), count, static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE));
  out.append(reinterpret_cast<const char*>(codes.data()), size_bytes);
  codes.clear();
}

class NfcStep final : public TokenizerStep {
 public:
  explicit NfcStep(TokenizerStep& next) : next_(next) {}

 private:
  size_t Consume(std::string_view text, bool ends_piece) override {
    size_t end = text.size();
    if (!ends_piece) {
      do {
        end = PreviousCharacter(text, end);
      } while (end > 0 && MayJoin(CodePoint(CharacterAt(text, end))));
    }
    next_.Write(ToNfc(text.substr(0, end)), ends_piece);
    return end;
  }

  TokenizerStep& next_;
};

}  // namespace

std::string ToNfc(std::string_view text) {
  const auto is_ascii = [&](size_t at) {
    return at >= text.size() || static_cast<uint8_t>(text[at]) < 0x80;
  };
  std::string out;
  std::vector<utf8proc_int32_t> codes;
  for (size_t at = 0; at < text.size();) {
    const std::string_view character = CharacterAt(text, at);
    const char32_t code = is_ascii(at) ? static_cast<uint8_t>(text[at]) : CodePoint(character);
    if ((is_ascii(at) && is_ascii(at + 1)) || IsInert(code)) {
      Compose(codes, out);
      out += character;
    } else {
      std::array<utf8proc_int32_t, 4> parts{};  // No canonical decomposition has more than 4 parts.
      const utf8proc_ssize_t count =
          utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(), parts.size(),
                                  UTF8PROC_DECOMPOSE, nullptr);
      codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    }
    at += character.size();
  }
  Compose(codes, out);
  return out;
}

std::unique_ptr<TokenizerStep> MakeNfcStep(TokenizerStep& next) {
  return std::make_unique<NfcStep>(next);
}

}  // namespace shardkeep::train
