// Steps through text that is known to be UTF-8.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace shardkeep::train {

constexpr bool IsContinuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

// Where the character before offset `at` begins; 0 if there is none.
constexpr size_t PreviousCharacter(std::string_view text, size_t at) {
  if (at > 0) --at;
  while (at > 0 && IsContinuation(text[at])) --at;
  return at;
}

// The character that begins at offset `at`.
constexpr std::string_view CharacterAt(std::string_view text, size_t at) {
  size_t end = at + 1;
  while (end < text.size() && IsContinuation(text[end])) ++end;
  return text.substr(at, end - at);
}

constexpr char32_t CodePoint(std::string_view character) {
  char32_t code = static_cast<uint8_t>(character[0]);
  if (character.size() > 1) code &= 0x7FU >> character.size();
  for (const char byte : character.substr(1)) code = code << 6 | (byte & 0x3F);
  return code;
}

}  // namespace shardkeep::train
