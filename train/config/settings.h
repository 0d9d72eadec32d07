// A TOML file and the command line's changes to it, as a flat list of typed values.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/model/value.h"

namespace shardkeep::train {

// The accessors throw Error (kInvalidArgument), saying where the value stands and what is expected.
struct Setting {
  std::string key;     // "optimizer.lr"
  std::string origin;  // "run.toml:12" or "--set"
  Value value;
  std::optional<std::string> typed;  // On the command line, where a string needs no quotes.

  std::string Text() const;
  bool Flag() const;
  // Also from a float such as 5e5, if that is whole.
  int64_t Integer(int64_t least, int64_t most = int64_t{1} << 40) const;
  // Finite, at least 0, and less than `limit`.
  double Number(double limit = std::numeric_limits<float>::max()) const;
  std::vector<Setting> Items() const;   // Of a list.
  std::vector<Setting> Fields() const;  // Of a table.

  // In any letter case.
  template <typename T>
  T Choice(const std::map<std::string, T>& choices) const {
    std::vector<std::string> names;
    names.reserve(choices.size());
    for (const auto& [name, choice] : choices) names.push_back(name);
    return choices.at(OneOf(names));
  }
  std::string OneOf(std::span<const std::string> names) const;

  [[noreturn]] void FailExpected(std::string_view expected) const;
  // With the nearest of the keys that there are.
  [[noreturn]] void FailUnknown(std::span<const std::string> keys) const;
};

// `changes` are KEY=VALUE, and replace what the text has. Throws Error (kInvalidArgument).
std::vector<Setting> ParseSettings(std::string_view text, const std::string& path,
                                   std::span<const std::string> changes,
                                   const std::string& changes_origin);

}  // namespace shardkeep::train
