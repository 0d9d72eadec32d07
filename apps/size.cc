#include "apps/size.h"

#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

std::optional<double> UnitBytes(const std::string& unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (power == std::string_view::npos ||
      (!rest.empty() && rest != "b" && rest != "ib" && rest != "i")) {
    return std::nullopt;
  }
  return std::pow(rest == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
}

}  // namespace

int64_t ParseSize(std::string_view text, std::string_view option) {
  const std::string_view typed = Trimmed(text);
  double number = 0;
  const char* end = std::from_chars(typed.data(), typed.data() + typed.size(), number).ptr;
  const double bytes =
      number * UnitBytes(AsciiLower(Trimmed(typed.substr(end - typed.data())))).value_or(0);
  if (std::isnan(bytes) || bytes < 1 || bytes > 0x1p62) {
    Fail(ErrorKind::kInvalidArgument, "{} {} is not a size. Write it like 256MiB or 2GB.", option,
         Quoted(text));
  }
  return std::llround(bytes);
}

}  // namespace shardkeep
