// Lexical work on paths; no I/O.
#pragma once

#include <string>
#include <string_view>

namespace shardkeep {

std::string JoinPath(std::string_view directory, std::string_view name);

// Both ignore trailing slashes. The parent of a bare name is ".", and that of "/" is "/".
std::string ParentPath(std::string_view path);
std::string BaseName(std::string_view path);

// Without "." and spare slashes. ".." stays, since a link may stand before it.
std::string PlainPath(std::string_view path);

// True if joining `name` to a directory cannot lead out of it: it is relative, and has no "..".
bool StaysInside(std::string_view name);

}  // namespace shardkeep
