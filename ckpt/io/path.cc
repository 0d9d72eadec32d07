#include "ckpt/io/path.h"

#include <algorithm>

#include <boost/filesystem/path.hpp>

namespace shardkeep {
namespace {

boost::filesystem::path ToPath(std::string_view text) {
  while (text.size() > 1 && text.ends_with('/')) text.remove_suffix(1);
  return {std::string(text)};
}

}  // namespace

std::string JoinPath(std::string_view directory, std::string_view name) {
  return (ToPath(directory) / ToPath(name)).string();
}

std::string ParentPath(std::string_view path) {
  const boost::filesystem::path parent = ToPath(path).parent_path();
  if (!parent.empty()) return parent.string();
  return path.starts_with('/') ? "/" : ".";
}

std::string BaseName(std::string_view path) { return ToPath(path).filename().string(); }

std::string PlainPath(std::string_view path) {
  boost::filesystem::path plain;
  for (const boost::filesystem::path& part : ToPath(path)) {
    if (!part.filename_is_dot()) plain /= part;
  }
  return plain.empty() && !path.empty() ? "." : plain.string();
}

bool StaysInside(std::string_view name) {
  const boost::filesystem::path path = ToPath(name);
  return !name.empty() && name.find('\0') == std::string_view::npos && path.is_relative() &&
         std::none_of(path.begin(), path.end(),
                      [](const auto& part) { return part.string() == ".."; });
}

}  // namespace shardkeep
