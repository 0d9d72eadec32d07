#include "ckpt/model/naming.h"

#include <fnmatch.h>

#include <algorithm>

#include "ckpt/base/text.h"

namespace shardkeep {

bool MatchesGlob(const std::string& pattern, const std::string& name) {
  // A list may hold thousands of exact names, and fnmatch converts both strings for each.
  for (size_t i = 0; i < pattern.size(); ++i) {
    const char next = pattern[i];
    if (next == '*' || next == '?' || next == '[' || next == '\\') break;
    if (i >= name.size() || name[i] != next) return false;
  }
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool MatchesAnyGlob(std::span<const std::string> patterns, const std::string& name) {
  return std::ranges::any_of(
      patterns, [&](const std::string& pattern) { return MatchesGlob(pattern, name); });
}

std::vector<std::string> ExactPatterns(std::span<const std::string> names) {
  if (names.size() > kMaxListedNames) return {};
  std::vector<std::string> patterns;
  for (const std::string& name : names) {
    std::string& pattern = patterns.emplace_back();
    for (const char c : name) {
      if (c == '*' || c == '?' || c == '[') {
        pattern += {'[', c, ']'};
      } else if (c == '\\') {
        pattern += R"([\\])";
      } else {
        pattern += c;
      }
    }
  }
  return patterns;
}

std::string WithChangedPrefix(std::string name, std::span<const PrefixChange> changes) {
  for (const auto& [from, to] : changes) {
    if (!name.starts_with(from)) continue;
    name.replace(0, from.size(), to);
    break;
  }
  return name;
}

}  // namespace shardkeep
