#include "ckpt/base/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>

#include <fmt/core.h>

#include "ckpt/base/bytes.h"

namespace shardkeep {
namespace {

struct DecodedCharacter {
  size_t length = 0;  // 0 if it is malformed.
  int32_t code = 0;
};

DecodedCharacter DecodeFirst(std::string_view text) {
  utf8proc_int32_t code = 0;
  const utf8proc_ssize_t length = utf8proc_iterate(
      reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
  if (length <= 0) return {};
  return {.length = static_cast<size_t>(length), .code = code};
}

bool IsControl(int32_t code) {
  const bool turns_text = (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || turns_text;
}

}  // namespace

bool IsUtf8(std::string_view text) {
  constexpr uint64_t kHighBits = 0x8080808080808080;
  while (!text.empty()) {
    // Training data is checked too, and most of it is ASCII, which needs no call to the library.
    const bool is_ascii =
        text.size() >= sizeof kHighBits && (LoadScalar<uint64_t>(text.data()) & kHighBits) == 0;
    const size_t length = is_ascii ? sizeof kHighBits : DecodeFirst(text).length;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string_view Utf8Prefix(std::string_view text, size_t max_bytes) {
  size_t end = 0;
  while (end < text.size()) {
    const size_t length = std::max<size_t>(1, DecodeFirst(text.substr(end)).length);
    if (end + length > max_bytes) break;
    end += length;
  }
  return text.substr(0, end);
}

size_t DisplayWidth(std::string_view text) {
  size_t width = 0;
  while (!text.empty()) {
    const auto [length, code] = DecodeFirst(text);
    width += length == 0 ? 1 : utf8proc_charwidth(code);
    text.remove_prefix(std::max<size_t>(1, length));
  }
  return width;
}

std::string Printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const auto [length, code] = DecodeFirst(text);
    if (length == 0 || IsControl(code)) {
      out += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
      text.remove_prefix(1);
    } else {
      out += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return out;
}

std::string Quoted(std::string_view text) { return fmt::format("'{}'", Printable(text)); }

std::string QuotedList(std::span<const std::string> names) {
  std::string out;
  for (const std::string& name : names.first(std::min(names.size(), kMaxListedNames))) {
    out += (out.empty() ? "" : ", ") + Quoted(name);
  }
  if (names.size() > kMaxListedNames)
    out += fmt::format(" and {} more", names.size() - kMaxListedNames);
  return out;
}

std::string Counted(int64_t count, std::string_view noun) {
  std::string digits = std::to_string(count);
  for (int64_t at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, 1, ',');
  return fmt::format("{} {}{}", digits, noun, count == 1 ? "" : "s");
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, int{value < 10} + int{value < 100}, kUnits[unit]);
}

std::string Hex(uint64_t value) { return fmt::format("{:016x}", value); }

std::optional<int64_t> ParseDecimal(std::string_view text) {
  if (text.empty() || text[0] == '-') return std::nullopt;
  int64_t value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

std::string_view AsClause(std::string_view sentence) {
  return sentence.substr(0, sentence.size() - (sentence.ends_with('.') ? 1 : 0));
}

bool NaturalLess(std::string_view a, std::string_view b) {
  constexpr std::string_view kDigits = "0123456789";
  while (!a.empty() && !b.empty()) {
    const size_t a_digits = std::min(a.find_first_not_of(kDigits), a.size());
    const size_t b_digits = std::min(b.find_first_not_of(kDigits), b.size());
    if (a_digits > 0 && b_digits > 0 && a_digits != b_digits) return a_digits < b_digits;
    if (a[0] != b[0]) break;
    a.remove_prefix(1);
    b.remove_prefix(1);
  }
  return a < b;
}

std::string AsciiLower(std::string_view text) {
  std::string out(text);
  for (char& c : out) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return out;
}

std::string_view Trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

}  // namespace shardkeep
