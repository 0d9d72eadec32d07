// Translates regular expressions from Oniguruma's syntax to PCRE2's.
#pragma once

#include <string>
#include <string_view>

namespace shardkeep::train {

// Rewrites `source`, a pattern for Oniguruma, so that PCRE2 finds the same matches. Throws Error
// (kUnsupported), naming `origin`, for any syntax on which the two are not known to agree.
std::string TranslatePattern(std::string_view source, const std::string& origin);

}  // namespace shardkeep::train
