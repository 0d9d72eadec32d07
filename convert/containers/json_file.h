// Parses and writes the JSON in checkpoints, such as config.json and the index of a model's files.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "ckpt/base/bytes.h"

namespace shardkeep {

using Json = nlohmann::json;

// The size of the largest JSON file that Shardkeep reads.
inline constexpr int64_t kMaxJsonBytes = 256 * kMiB;

// Parses `text` as a JSON object in UTF-8. It accepts a byte-order mark, and reads as null the NaN
// and Infinity that Python writes. Throws Error (kCorrupt), naming `origin`, for any other text.
Json ParseJsonObject(std::string_view text, const std::string& origin);

// Returns `text` as a quoted JSON string. Bytes that are not UTF-8 become U+FFFD.
std::string JsonString(const std::string& text);

}  // namespace shardkeep
