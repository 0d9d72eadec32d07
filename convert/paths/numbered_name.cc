#include "convert/paths/numbered_name.h"

#include "ckpt/base/text.h"

namespace shardkeep {

std::string NumberedName::IndexName() const {
  return stem + (stem.ends_with(ending) ? "" : ending) + ".index.json";
}

std::optional<NumberedName> ParseNumberedName(std::string_view name) {
  constexpr std::string_view kOf = "-of-";
  const size_t of = name.rfind(kOf);
  if (of == std::string_view::npos || of == 0) return std::nullopt;
  const size_t dash = name.find_last_of("-_", of - 1);
  const size_t dot = name.find('.', of);
  if (dash == std::string_view::npos || dot == std::string_view::npos) return std::nullopt;
  const auto number = ParseDecimal(name.substr(dash + 1, of - dash - 1));
  const auto count = ParseDecimal(name.substr(of + kOf.size(), dot - of - kOf.size()));
  if (!number || !count || *number > *count) return std::nullopt;
  return NumberedName{std::string(name.substr(0, dash)), *number, *count,
                      std::string(name.substr(dot))};
}

}  // namespace shardkeep
