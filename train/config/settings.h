// Reads a TOML file, and the command line's changes to it, into a flat list of keys and values.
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

// One key with its value. Each accessor throws Error (kInvalidArgument) if the value does not suit
// it, saying where the value was written and what is expected.
struct Setting {
  std::string key;     // The full key, such as "optimizer.lr".
  std::string origin;  // Where the value was written, such as "run.toml:12".
  Value value;
  // The value as it was typed on the command line, where a string needs no quotes.
  std::optional<std::string> typed;

  std::string Text() const;
  bool Flag() const;
  // Returns a whole number from `least` to `most`. A float such as 5e5 is accepted if it is whole.
  int64_t Integer(int64_t least, int64_t most = int64_t{1} << 40) const;
  // Returns a finite number that is at least 0 and less than `limit`.
  double Number(double limit = std::numeric_limits<float>::max()) const;
  std::vector<Setting> Items() const;   // Returns the items of a list.
  std::vector<Setting> Fields() const;  // Returns the fields of a table.

  // Returns the entry of `choices` that the value names, in any letter case.
  template <typename T>
  T Choice(const std::map<std::string, T>& choices) const {
    std::vector<std::string> names;
    names.reserve(choices.size());
    for (const auto& [name, choice] : choices) names.push_back(name);
    return choices.at(OneOf(names));
  }
  // Returns the value in lower case. Throws Error unless it is one of `names`.
  std::string OneOf(std::span<const std::string> names) const;

  // Throws Error, saying that the value must be `expected`.
  [[noreturn]] void FailExpected(std::string_view expected) const;
  // Throws Error, saying that `key` is unknown and which of the valid `keys` is nearest to it.
  [[noreturn]] void FailUnknown(std::span<const std::string> keys) const;
};

// Returns the settings in `text`, the contents of the TOML file at `path`. Each of `changes` has
// the form KEY=VALUE, replaces what the text has, and gets `changes_origin` as its origin. Throws
// Error (kInvalidArgument) if the text or a change is malformed.
std::vector<Setting> ParseSettings(std::string_view text, const std::string& path,
                                   std::span<const std::string> changes,
                                   const std::string& changes_origin);

}  // namespace shardkeep::train
