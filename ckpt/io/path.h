// Operations on paths as text. They do no I/O.
#pragma once

#include <string>
#include <string_view>

namespace shardkeep {

std::string JoinPath(std::string_view directory, std::string_view name);

// ParentPath and BaseName ignore trailing slashes. The parent of a bare name is ".", and that of
// "/" is "/".
std::string ParentPath(std::string_view path);
std::string BaseName(std::string_view path);

// Returns `path` without "." and redundant slashes. ".." stays, since a symbolic link may precede
// it.
std::string PlainPath(std::string_view path);

// Returns whether joining `name` to a directory cannot lead out of it: it is relative, and has no
// "..".
bool StaysInside(std::string_view name);

}  // namespace shardkeep
