// The names of files that share a model between them, such as "model-00002-of-00005.safetensors".
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

struct NumberedName {
  std::string stem;  // The start of the name, such as "model".
  int64_t number = 0;
  int64_t count = 0;
  std::string ending;  // The extension with its dot, such as ".safetensors".

  // Returns the name of the index that lists such files: "model.safetensors.index.json".
  std::string IndexName() const;
};

// Splits a `name` of the form "<stem>-<number>-of-<count>.<extension>". An underscore may replace
// the first dash. Returns nothing for any other name, or if the number is above the count.
std::optional<NumberedName> ParseNumberedName(std::string_view name);

}  // namespace shardkeep
