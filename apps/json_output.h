#pragma once

#include <nlohmann/json.hpp>

#include "ckpt/model/value.h"

namespace shardkeep {

using JsonOutput = nlohmann::ordered_json;

// Always valid JSON, in ASCII, whatever bytes its strings hold.
void PrintJson(const JsonOutput& json);

// JSON has no infinity or NaN, so they become the strings "Infinity", "-Infinity" and "NaN".
JsonOutput NumberToJson(double number);

// Tuples become lists and keys strings; bytes become {"bytes": size}.
JsonOutput ValueToJson(const Value& value);

// Appends a key that is known to be new. The usual insertion searches all earlier ones.
void AppendMember(JsonOutput& object, std::string key, JsonOutput value);

}  // namespace shardkeep
