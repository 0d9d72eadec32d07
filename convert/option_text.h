// A conversion's options as people type them. All throw Error (kInvalidArgument), naming `option`.
#pragma once

#include <cstdint>
#include <string_view>

#include "convert/convert.h"

namespace shardkeep {

// "256MiB", "2GB", "1.5G" or plain bytes, in any letter case. "GB" is decimal; "GiB" and a bare "G"
// are binary.
int64_t ParseSize(std::string_view text, std::string_view option);

// "bf16", "bfloat16", "fp32" and the like.
DType ParseTargetDType(std::string_view text, std::string_view option);

Naming ParseNaming(std::string_view text, std::string_view option);

}  // namespace shardkeep
