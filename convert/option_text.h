// Parses the options of a conversion as people type them. Each function throws Error
// (kInvalidArgument) for a bad `text`. The message calls the option by `option`, which is the
// caller's own name for it.
#pragma once

#include <cstdint>
#include <string_view>

#include "convert/convert.h"

namespace shardkeep {

// Returns the number of bytes in a size such as "256MiB", "2GB", "1.5G" or "4096", in any letter
// case. "GB" is decimal, while "GiB" and a bare "G" are binary.
int64_t ParseSize(std::string_view text, std::string_view option);

// Returns the dtype for a name such as "bf16", "bfloat16" or "fp32".
DType ParseTargetDType(std::string_view text, std::string_view option);

// Returns the naming for "hf" or "megatron", in any letter case.
Naming ParseNaming(std::string_view text, std::string_view option);

}  // namespace shardkeep
