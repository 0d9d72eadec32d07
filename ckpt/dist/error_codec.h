// Sends an Error, with its kind and its remedies, from one rank to another.
#pragma once

#include <string>
#include <string_view>

#include "ckpt/base/error.h"

namespace shardkeep {

std::string EncodeError(const Error& error);

// Returns the Error that EncodeError made `bytes` of. Throws Error (kCorrupt) for other bytes.
Error DecodeError(std::string_view bytes);

}  // namespace shardkeep
