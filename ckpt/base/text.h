#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace shardkeep {

bool IsUtf8(std::string_view text);

// Returns the longest start of `text` that has at most `max_bytes` and splits no UTF-8 character.
std::string_view Utf8Prefix(std::string_view text, size_t max_bytes);

// Returns the number of columns that `text` takes in a terminal.
size_t DisplayWidth(std::string_view text);

// Escapes control characters and broken UTF-8, so that text from a file cannot steer a terminal.
std::string Printable(std::string_view text);

// Printable, in single quotes.
std::string Quoted(std::string_view text);

inline constexpr size_t kMaxListedNames = 6;

// "'a', 'b', 'c' and 9 more".
std::string QuotedList(std::span<const std::string> names);

// "1 tensor", "1,024 tensors".
std::string Counted(int64_t count, std::string_view noun);

// "512 B", "1.50 GiB".
std::string FormatBytes(int64_t bytes);

// 16 lower-case hex digits.
std::string Hex(uint64_t value);

// The value of a string of decimal digits and nothing else, if it fits.
std::optional<int64_t> ParseDecimal(std::string_view text);

// A sentence without its full stop, to stand inside another.
std::string_view AsClause(std::string_view sentence);

// As people sort names: "layer.2" before "layer.10".
bool NaturalLess(std::string_view a, std::string_view b);

std::string AsciiLower(std::string_view text);

// Without the white space at both ends.
std::string_view Trimmed(std::string_view text);

}  // namespace shardkeep
