#pragma once

#include <string>
#include <string_view>

#include "ckpt/model/value.h"

namespace shardkeep {

// Equal values give equal bytes. Throws Error (kInvalidArgument) past kMaxValueDepth.
std::string EncodeValue(const Value& value);

// Throws Error (kCorrupt).
Value DecodeValue(std::string_view bytes);

}  // namespace shardkeep
