#include "convert/containers/pickle/code_points.h"

#include <utf8proc.h>

#include <array>

namespace shardkeep {

void AppendCodePoint(std::string& text, uint32_t code) {
  std::array<utf8proc_uint8_t, 4> encoded{};
  const utf8proc_ssize_t length =
      utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), encoded.data());
  text.append(reinterpret_cast<const char*>(encoded.data()), length);
}

std::string TextOfLatin1(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) AppendCodePoint(text, static_cast<uint8_t>(byte));
  return text;
}

std::optional<std::string> Latin1Of(std::string_view text) {
  std::string bytes;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(
        reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
    if (length <= 0 || code > 0xFF) return std::nullopt;
    bytes += static_cast<char>(code);
    text.remove_prefix(length);
  }
  return bytes;
}

}  // namespace shardkeep
