// Converts between UTF-8 and the code points in which pickles spell some strings and bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

// Appends `code`, which must be at most U+10FFFF, to `text` in UTF-8. A lone surrogate is encoded
// like any other code point, as in Python's binary pickles.
void AppendCodePoint(std::string& text, uint32_t code);

// Returns UTF-8 text that has one code point for each of `bytes`, like `bytes.decode("latin1")`.
std::string TextOfLatin1(std::string_view bytes);

// Returns one byte for each code point of `text`, like `text.encode("latin1")`. Returns nothing if
// `text` is not UTF-8 or has a code point above U+00FF.
std::optional<std::string> Latin1Of(std::string_view text);

}  // namespace shardkeep
