#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "ckpt/base/bytes.h"

namespace shardkeep {

using Json = nlohmann::json;

inline constexpr int64_t kMaxJsonBytes = 256 * kMiB;

// Accepts a byte-order mark, and the NaN and Infinity that Python writes, which read as null.
// Throws Error (kCorrupt), naming `origin`, unless the text is a JSON object.
Json ParseJsonObject(std::string_view text, const std::string& origin);

// `text` as a JSON string.
std::string JsonString(const std::string& text);

}  // namespace shardkeep
