#pragma once

#include <string>
#include <string_view>

namespace shardkeep::train {

// Rewrites a pattern of Oniguruma's so that PCRE2 finds the same matches. Throws Error
// (kUnsupported), naming `origin`, for all syntax but that on which they are known to agree.
std::string TranslatePattern(std::string_view source, const std::string& origin);

}  // namespace shardkeep::train
