#include "train/data/tokenizer/pattern_syntax.h"

#include <algorithm>
#include <array>
#include <cctype>

#include <fmt/core.h>

#include "ckpt/base/text.h"
#include "train/data/tokenizer/spec.h"
#include "train/data/utf8.h"

namespace shardkeep::train {
namespace {

// The code points with and without Unicode's White_Space property. PCRE2's own \s would match
// U+180E too.
constexpr std::string_view kSpace = "9-D 20 85 A0 1680 2000-200A 2028-2029 202F 205F 3000";
constexpr std::string_view kNotSpace =
    "0-8 E-1F 21-84 86-9F A1-167F 1681-1FFF 200B-2027 202A-202E 2030-205E 2060-2FFF 3001-10FFFF";

struct Additions {
  std::string_view category;
  std::string_view ranges;
};

// The code points that each category gained between Unicode 14 (PCRE2 10.42) and Unicode 16 (the
// tokenizers library). A pattern may use only these categories and their first letters as
// properties.
constexpr auto kAdditions = std::to_array<Additions>({
    {"Lu", "1C89 A7CB-A7CC A7DA A7DC 10D50-10D65"},
    {"Ll", "1C8A A7CD A7DB 10D70-10D85 1DF25-1DF2A"},
    {"Lt", ""},
    {"Lm", "10D4E 10D6F 16D40-16D42 16D6B-16D6C 1E030-1E06D 1E4EB"},
    {"Lo",
     "105C0-105F3 10D4A-10D4D 10D4F 10EC2-10EC4 1123F-11240 11380-11389 1138B 1138E 11390-113B5 "
     "113B7 113D1 113D3 11BC0-11BE0 11F02 11F04-11F10 11F12-11F33 1342F 13441-13446 13460-143FA "
     "16100-1611D 16D43-16D6A 18CFF 1B132 1B155 1E4D0-1E4EA 1E5D0-1E5ED 1E5F0 2B739 2EBF0-2EE5D "
     "31350-323AF"},
    {"M",
     "897 CF3 ECE 10D69-10D6D 10EFC-10EFF 11241 113B8-113C0 113C2 113C5 113C7-113CA 113CC-113D0 "
     "113D2 113E1-113E2 11F00-11F01 11F03 11F34-11F3A 11F3E-11F42 11F5A 13440 13447-13455 "
     "1611E-1612F 1E08F 1E4EC-1E4EF 1E5EE-1E5EF"},
    {"Nd",
     "10D40-10D49 116D0-116E3 11BF0-11BF9 11F50-11F59 16130-16139 16D70-16D79 1CCF0-1CCF9 "
     "1E4F0-1E4F9 1E5F1-1E5FA"},
    {"Nl", ""},
    {"No", "1D2C0-1D2D3"},
    {"Pc", ""},
    {"P",
     "1B4E-1B4F 1B7F 10D6E 113D4-113D5 113D7-113D8 11B00-11B09 11BE1 11F43-11F4F 16D6D-16D6F "
     "1E5FF"},
    {"S",
     "2427-2429 2FFC-2FFF 31E4-31E5 31EF 10D8E-10D8F 1CC00-1CCEF 1CD00-1CEB3 1F6DC 1F774-1F776 "
     "1F77B-1F77F 1F7D9 1F8B2-1F8BB 1F8C0-1F8C1 1FA75-1FA77 1FA87-1FA89 1FA8F 1FAAD-1FAAF "
     "1FABB-1FABF 1FAC6 1FACE-1FACF 1FADA-1FADC 1FADF 1FAE8-1FAE9 1FAF7-1FAF8 1FBCB-1FBEF"},
    {"Z", ""},
});

// Turns hexadecimal `ranges` such as "9-D 20" into the text between the brackets of a character
// class.
std::string ClassMembers(std::string_view ranges) {
  if (ranges.empty()) return "";
  std::string members = "\\x{";
  for (const char c : ranges) {
    members += c == ' ' ? "}\\x{" : c == '-' ? "}-\\x{" : std::string(1, c);
  }
  return members + '}';
}

bool IsOneOf(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }

class Translator {
 public:
  Translator(std::string_view source, const std::string& origin)
      : source_(source), rest_(source), origin_(origin) {}

  std::string Run() {
    while (!rest_.empty()) {
      if (rest_[0] == '\\') {
        Escape();
      } else if (in_class_) {
        // Oniguruma nests and intersects character classes, and PCRE2 does not.
        if (rest_[0] == '[' || rest_.starts_with("&&")) Refuse(2);
        in_class_ = rest_[0] != ']';
        Copy(1);
      } else {
        OutsideClass();
      }
    }
    return out_;
  }

 private:
  [[noreturn]] void Refuse(size_t length) const {
    const size_t last = PreviousCharacter(rest_, std::min(length, rest_.size()));
    length = last + CharacterAt(rest_, last).size();
    RefuseTokenizer(origin_, fmt::format("{} in the pattern {}", Quoted(rest_.substr(0, length)),
                                         Quoted(source_)));
  }

  void Copy(size_t length) {
    out_ += rest_.substr(0, length);
    rest_.remove_prefix(std::min(length, rest_.size()));
  }

  // Returns the length of the rest of the pattern up to and including the next `close`.
  size_t LengthThrough(char close) const {
    const size_t at = rest_.find(close);
    if (at == std::string_view::npos) Refuse(1);
    return at + 1;
  }

  void Replace(size_t length, const std::string& members, bool negated = false) {
    if (in_class_ && negated) Refuse(length);
    out_ += in_class_ ? members : fmt::format("[{}{}]", negated ? "^" : "", members);
    rest_.remove_prefix(length);
  }

  void Property(size_t length, std::string_view name, bool negated) {
    std::string members = fmt::format("\\p{{{}}}", name);
    bool is_known = false;
    for (const auto& [category, ranges] : kAdditions) {
      if (category != name && category.substr(0, 1) != name) continue;
      is_known = true;
      members += ClassMembers(ranges);
    }
    if (!is_known) Refuse(length);
    Replace(length, members, negated);
  }

  void Escape() {
    const char c = rest_.size() > 1 ? rest_[1] : '\0';
    if (c == 's' || c == 'S') {
      Replace(2, ClassMembers(c == 's' ? kSpace : kNotSpace));
    } else if (c == 'd' || c == 'D') {
      Property(2, "Nd", c == 'D');
    } else if (rest_.starts_with("\\p{") || rest_.starts_with("\\P{")) {
      const size_t length = LengthThrough('}');
      Property(length, rest_.substr(3, length - 4), c == 'P');
    } else if (rest_.starts_with("\\x{")) {
      Copy(LengthThrough('}'));
    } else if (IsOneOf(c, "rntf ") || std::ispunct(static_cast<unsigned char>(c)) != 0) {
      Copy(2);
    } else {
      Refuse(2);
    }
  }

  void OutsideClass() {
    if (rest_.starts_with("(?i:")) return CaselessGroup();
    if (rest_.starts_with("(?:") || rest_.starts_with("(?=") || rest_.starts_with("(?!") ||
        rest_.starts_with("(?>")) {
      return Copy(3);
    }
    if (rest_.starts_with("(?") || rest_.starts_with("(*") || rest_.starts_with("[]") ||
        rest_.starts_with("[^]")) {
      Refuse(3);
    }
    if (IsOneOf(rest_[0], "^$")) Refuse(1);
    if (rest_[0] == '{') return Interval();
    if (rest_[0] == '.') return Replace(1, "\\n", true);
    in_class_ = rest_[0] == '[';
    Copy(1);
  }

  // Copies a repeat count such as {1,3}. It refuses the forms that Oniguruma reads differently:
  // there, {,n} is a count, and {n,m}+ and {n}? are repeats of a repeat.
  void Interval() {
    const size_t length = LengthThrough('}');
    if (!IsOneOf(rest_[1], "0123456789") ||
        rest_.find_first_not_of("0123456789,", 1) != length - 1 ||
        (length < rest_.size() && IsOneOf(rest_[length], "+?"))) {
      Refuse(length + 1);
    }
    Copy(length);
  }

  // Copies a (?i:...) group of ASCII letters, which is enough for English contractions. It refuses
  // pairs such as "ss" and "fi", which only Oniguruma lets match "ß" or a ligature.
  void CaselessGroup() {
    const size_t length = LengthThrough(')');
    const std::string body = AsciiLower(rest_.substr(4, length - 5));
    if (body.find_first_not_of("abcdefghijklmnopqrstuvwxyz'|[]") != std::string::npos) {
      Refuse(length);
    }
    for (const std::string_view pair : {"ss", "st", "ff", "fi", "fl", "[[", "]]"}) {
      if (body.find(pair) != std::string::npos) Refuse(length);
    }
    Copy(length);
  }

  std::string_view source_;
  std::string_view rest_;
  const std::string& origin_;
  std::string out_;
  bool in_class_ = false;
};

}  // namespace

std::string TranslatePattern(std::string_view source, const std::string& origin) {
  return Translator(source, origin).Run();
}

}  // namespace shardkeep::train
