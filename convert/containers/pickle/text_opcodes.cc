#include "convert/containers/pickle/text_opcodes.h"

#include <charconv>
#include <cstdint>

#include "convert/containers/pickle/code_points.h"

namespace shardkeep {
namespace {

// Removes `count` hexadecimal digits from the start of `text`, and returns their value.
std::optional<uint32_t> TakeHexDigits(std::string_view& text, size_t count) {
  uint32_t value = 0;
  if (text.size() < count) return std::nullopt;
  const std::string_view digits = text.substr(0, count);
  const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  if (result.ptr != digits.data() + digits.size()) return std::nullopt;
  text.remove_prefix(count);
  return value;
}

}  // namespace

std::optional<std::string> ParsePickledLong(std::string_view line) {
  if (line.ends_with('L')) line.remove_suffix(1);
  const bool is_negative = line.starts_with('-');
  if (is_negative) line.remove_prefix(1);
  if (line.empty()) return std::nullopt;
  std::string bytes(line.size() / 2 + 2, '\0');
  for (const char digit : line) {
    if (digit < '0' || digit > '9') return std::nullopt;
    int carry = is_negative ? '0' - digit : digit - '0';
    for (char& byte : bytes) {
      carry += 10 * static_cast<uint8_t>(byte);
      byte = static_cast<char>(carry);
      carry >>= 8;
    }
  }
  // The top byte is spare if it only repeats the sign of the one below it.
  while (bytes.size() > 1 &&
         bytes.back() == ((bytes[bytes.size() - 2] & 0x80) != 0 ? '\xff' : '\0')) {
    bytes.pop_back();
  }
  return bytes;
}

std::optional<double> ParsePickledFloat(std::string_view line) {
  double value = 0;
  const char* end = line.data() + line.size();
  const auto result = std::from_chars(line.data(), line.data() + line.size(), value);
  return result.ec == std::errc() && result.ptr == end ? std::optional(value) : std::nullopt;
}

std::optional<std::string> ParsePickledUnicode(std::string_view line) {
  std::string text;
  while (!line.empty()) {
    const size_t digits = line.starts_with("\\u") ? 4 : line.starts_with("\\U") ? 8 : 0;
    std::optional<uint32_t> code = static_cast<uint8_t>(line[0]);
    line.remove_prefix(digits > 0 ? 2 : 1);
    if (digits > 0) code = TakeHexDigits(line, digits);
    if (!code || *code > 0x10FFFF) return std::nullopt;
    AppendCodePoint(text, *code);
  }
  return text;
}

std::optional<std::string> ParsePickledRepr(std::string_view line) {
  if (line.size() < 2 || line.front() != line.back() || (line[0] != '\'' && line[0] != '"'))
    return std::nullopt;
  line = line.substr(1, line.size() - 2);
  std::string bytes;
  while (!line.empty()) {
    const bool is_escape = line[0] == '\\' && line.size() > 1;
    const char letter = line[is_escape ? 1 : 0];
    line.remove_prefix(is_escape ? 2 : 1);
    const size_t control = std::string_view("nrt").find(letter);
    if (is_escape && letter == 'x') {
      const std::optional<uint32_t> byte = TakeHexDigits(line, 2);
      if (!byte) return std::nullopt;
      bytes += static_cast<char>(*byte);
    } else {
      bytes += is_escape && control != std::string_view::npos ? "\n\r\t"[control] : letter;
    }
  }
  return bytes;
}

}  // namespace shardkeep
