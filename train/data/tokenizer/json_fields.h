// Helpers that read the fields of a tokenizer.json. Each throws Json::exception for a value of the
// wrong kind.
#pragma once

#include <string>
#include <vector>

#include "convert/containers/json_file.h"

namespace shardkeep::train {

// Returns the value of `key` in `object`, or JSON's null if it is not there.
inline const Json& Field(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

inline bool Flag(const Json& object, const char* key, bool otherwise = false) {
  const Json& value = Field(object, key);
  return value.is_null() ? otherwise : value.get<bool>();
}

inline std::string Text(const Json& object, const char* key) {
  const Json& value = Field(object, key);
  return value.is_null() ? "" : value.get<std::string>();
}

// Returns the components that `part` lists under `list_key` if it is a "Sequence", however deeply
// they are nested. Otherwise it returns `part` alone, or nothing for null.
inline std::vector<const Json*> Flatten(const Json& part, const char* list_key) {
  if (part.is_null()) return {};
  if (Text(part, "type") != "Sequence") return {&part};
  std::vector<const Json*> all;
  for (const Json& inner : part.at(list_key)) {
    for (const Json* leaf : Flatten(inner, list_key)) all.push_back(leaf);
  }
  return all;
}

}  // namespace shardkeep::train
