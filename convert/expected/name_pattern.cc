#include "convert/expected/name_pattern.h"

#include <algorithm>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {

NamePattern::NamePattern(const std::string& expression) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.c_str()),
                                   expression.size(), 0, &error, &offset, nullptr);
  if (code == nullptr)
    Fail(ErrorKind::kInvalidArgument, "{} is no regular expression.", Quoted(expression));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
}

std::optional<NamePattern::Match> NamePattern::Search(std::string_view name) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
      pcre2_match_data_create(2, nullptr), pcre2_match_data_free);
  // A result of 0 means a match that has more groups than `data` has room for.
  const int groups = pcre2_match(static_cast<const pcre2_code*>(code_.get()),
                                 reinterpret_cast<PCRE2_SPTR>(name.data()), name.size(), 0, 0,
                                 data.get(), nullptr);
  if (groups < 0) return std::nullopt;
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data.get());
  Match match{bounds[0], bounds[1]};
  if (groups != 1 && bounds[2] != PCRE2_UNSET)
    match.group = name.substr(bounds[2], bounds[3] - bounds[2]);
  return match;
}

bool MatchesAny(std::span<const NamePattern> patterns, std::string_view name) {
  return std::ranges::any_of(
      patterns, [&](const NamePattern& each) { return each.Search(name).has_value(); });
}

}  // namespace shardkeep
