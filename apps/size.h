#pragma once

#include <cstdint>
#include <string_view>

namespace shardkeep {

// "256MiB", "2GB", "1.5G" or plain bytes, in any letter case. "GB" is decimal; "GiB" and a bare "G"
// are binary. Throws Error (kInvalidArgument), naming `option`.
int64_t ParseSize(std::string_view text, std::string_view option);

}  // namespace shardkeep
