// Turns a Value into the bytes that a checkpoint stores, and back.
#pragma once

#include <string>
#include <string_view>

#include "ckpt/model/value.h"

namespace shardkeep {

// Returns the stored form of `value`. Equal values give equal bytes. Throws Error
// (kInvalidArgument) if it is nested deeper than kMaxValueDepth.
std::string EncodeValue(const Value& value);

// Returns the value that `bytes` encode. Throws Error (kCorrupt) if they encode none.
Value DecodeValue(std::string_view bytes);

}  // namespace shardkeep
