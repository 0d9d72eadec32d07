// Reads token ids from a NumPy .npy file.
#pragma once

#include <memory>
#include <string_view>

#include "train/data/token_file.h"

namespace shardkeep::train {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Returns the token ids in `file`, which starts with kNpyMagic. Throws Error unless it holds
// exactly one array of integers, with one or two dimensions, in C order.
TokenFile OpenNpy(std::unique_ptr<ReadableFile> file);

}  // namespace shardkeep::train
