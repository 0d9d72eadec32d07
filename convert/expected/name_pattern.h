// Matches names against the regular expressions of transformers.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace shardkeep {

// A regular expression in Python's syntax, which is how transformers describes names. Copies share
// the compiled form. It is thread-safe.
class NamePattern {
 public:
  struct Match {
    size_t begin = 0;
    size_t end = 0;
    std::string_view group;  // The text that the first group captured, if there is such a group.
  };

  // Compiles `expression`. Throws Error (kInvalidArgument) if its syntax is bad.
  explicit NamePattern(const std::string& expression);

  // Returns the first match anywhere in `name`.
  std::optional<Match> Search(std::string_view name) const;

 private:
  std::shared_ptr<void> code_;
};

bool MatchesAny(std::span<const NamePattern> patterns, std::string_view name);

}  // namespace shardkeep
