// Prints the results of commands as JSON.
#pragma once

#include <nlohmann/json.hpp>

#include "ckpt/model/value.h"

namespace shardkeep {

using JsonOutput = nlohmann::ordered_json;

// Prints `json` on standard output. The text is always valid JSON in ASCII, whatever bytes its
// strings hold.
void PrintJson(const JsonOutput& json);

// Returns `number` as JSON. JSON has no infinity or NaN, so those become the strings "Infinity",
// "-Infinity" and "NaN".
JsonOutput NumberToJson(double number);

// Returns `value` as JSON. Tuples become lists, keys become strings, and bytes become {"bytes":
// size}.
JsonOutput ValueToJson(const Value& value);

// Appends a member to `object`, which must not have `key` yet. The usual insertion would search all
// earlier keys.
void AppendMember(JsonOutput& object, std::string key, JsonOutput value);

}  // namespace shardkeep
