#include "ckpt/base/text.h"

#include <algorithm>
#include <array>
#include <charconv>

#include <fmt/core.h>

namespace shardkeep {
namespace {

struct DecodedCharacter {
  size_t length = 0;  // 0 if it is malformed.
  uint32_t code = 0;
};

DecodedCharacter DecodeFirst(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {.length = 1, .code = lead};
  if (lead < 0xC2 || lead > 0xF4) return {};
  const size_t length = 2 + size_t{lead >= 0xE0} + size_t{lead >= 0xF0};
  if (text.size() < length) return {};
  uint32_t code = lead & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto next = static_cast<uint8_t>(text[i]);
    if ((next & 0xC0) != 0x80) return {};
    code = code << 6 | (next & 0x3F);
  }
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  if (code < kSmallest[length] || code > 0x10FFFF || surrogate) return {};
  return {.length = length, .code = code};
}

bool IsControl(uint32_t code) {
  const bool turns_text = (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return code < 0x20 || (code >= 0x7F && code < 0xA0) || turns_text;
}

}  // namespace

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const size_t length = DecodeFirst(text).length;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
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
