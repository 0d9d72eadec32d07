// Checks UTF-8, and formats names and numbers for messages.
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

// Returns `text` with control characters and broken UTF-8 escaped, so that text from a file cannot
// steer a terminal.
std::string Printable(std::string_view text);

// Returns Printable(text) in single quotes.
std::string Quoted(std::string_view text);

inline constexpr size_t kMaxListedNames = 6;

// Returns up to kMaxListedNames of `names` and a count of the rest, such as "'a', 'b', 'c' and 9
// more".
std::string QuotedList(std::span<const std::string> names);

// Returns `count` with `noun` in the right number, such as "1 tensor" or "1,024 tensors".
std::string Counted(int64_t count, std::string_view noun);

// Returns a size for people, such as "512 B" or "1.50 GiB".
std::string FormatBytes(int64_t bytes);

// Returns `value` as 16 lower-case hexadecimal digits.
std::string Hex(uint64_t value);

// Returns the value of `text` if it consists only of decimal digits and fits, and nothing
// otherwise.
std::optional<int64_t> ParseDecimal(std::string_view text);

// Returns `sentence` without its full stop, for use inside another sentence.
std::string_view AsClause(std::string_view sentence);

// Returns whether `a` comes before `b` as people sort names, with "layer.2" before "layer.10".
bool NaturalLess(std::string_view a, std::string_view b);

std::string AsciiLower(std::string_view text);

// Returns `text` without the white space at both ends.
std::string_view Trimmed(std::string_view text);

}  // namespace shardkeep
