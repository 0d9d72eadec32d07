#include "convert/option_text.h"

#include <charconv>
#include <cmath>
#include <map>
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

DType ParseTargetDType(std::string_view text, std::string_view option) {
  const std::map<std::string, DType> spellings = {
      {"bfloat16", DType::kBF16}, {"float16", DType::kF16}, {"fp16", DType::kF16},
      {"float32", DType::kF32},   {"fp32", DType::kF32},    {"float64", DType::kF64},
      {"fp64", DType::kF64}};
  if (const auto known = spellings.find(AsciiLower(text)); known != spellings.end())
    return known->second;
  if (const std::optional<DType> dtype = ParseDType(text)) return *dtype;
  Fail(ErrorKind::kInvalidArgument, "{} {} is unknown. Choose bf16, f16, f32 or f64.", option,
       Quoted(text));
}

Naming ParseNaming(std::string_view text, std::string_view option) {
  if (AsciiLower(text) == "hf") return Naming::kHf;
  if (AsciiLower(text) == "megatron") return Naming::kMegatron;
  Fail(ErrorKind::kInvalidArgument, "{} {} is unknown. Choose hf or megatron.", option,
       Quoted(text));
}

}  // namespace shardkeep
