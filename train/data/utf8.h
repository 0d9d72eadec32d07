// Steps through UTF-8 text by characters, with utf8proc.
#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace shardkeep::train {

inline constexpr char32_t kNoCodePoint = 0xFFFFFFFF;

// Returns the size in bytes of a character that begins with `byte`, or 0 if no character begins
// with it.
inline size_t CharacterBytes(char byte) {
  // A scan over ASCII is twice as fast when its next offset does not wait for the table.
  if (static_cast<uint8_t>(byte) < 0x80) return 1;
  return static_cast<uint8_t>(utf8proc_utf8class[static_cast<uint8_t>(byte)]);
}

// Returns the offset at which the character before offset `at` begins, or 0 if there is none.
inline size_t PreviousCharacter(std::string_view text, size_t at) {
  if (at > 0) --at;
  while (at > 0 && CharacterBytes(text[at]) == 0) --at;
  return at;
}

// Returns the character that begins at offset `at` of `text`. The result is never empty.
inline std::string_view CharacterAt(std::string_view text, size_t at) {
  return text.substr(at, std::max<size_t>(CharacterBytes(text[at]), 1));
}

// Returns the code point that `text` begins with, or kNoCodePoint if it begins with invalid UTF-8.
inline char32_t CodePoint(std::string_view text) {
  utf8proc_int32_t code = 0;
  const auto* const bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  return utf8proc_iterate(bytes, std::ssize(text), &code) > 0 ? code : kNoCodePoint;
}

}  // namespace shardkeep::train
