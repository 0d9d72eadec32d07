// Parses the arguments that pickles of protocols 0 and 1 spell as lines of text. Each function
// takes the line without its newline, and returns nothing if it is malformed.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

// Returns a decimal integer of any size as little-endian bytes in two's complement.
std::optional<std::string> ParsePickledLong(std::string_view line);

std::optional<double> ParsePickledFloat(std::string_view line);

// Returns as UTF-8 a string in Python's raw-unicode-escape encoding.
std::optional<std::string> ParsePickledUnicode(std::string_view line);

// Returns the bytes of a Python 2 string that repr() has quoted.
std::optional<std::string> ParsePickledRepr(std::string_view line);

}  // namespace shardkeep
