#include "ckpt/model/dtype.h"

#include <array>
#include <numeric>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

struct Traits {
  std::string_view name;
  int bits;
  bool is_float;
};

constexpr std::array<Traits, kDTypeCount> kTraits = {{
    {"BOOL", 8, false},       {"U8", 8, false},         {"I8", 8, false},     {"U16", 16, false},
    {"I16", 16, false},       {"U32", 32, false},       {"I32", 32, false},   {"U64", 64, false},
    {"I64", 64, false},       {"F16", 16, true},        {"BF16", 16, true},   {"F32", 32, true},
    {"F64", 64, true},        {"C64", 64, false},       {"F8_E4M3", 8, true}, {"F8_E5M2", 8, true},
    {"F8_E4M3FNUZ", 8, true}, {"F8_E5M2FNUZ", 8, true}, {"F8_E8M0", 8, true}, {"F6_E2M3", 6, true},
    {"F6_E3M2", 6, true},     {"F4", 4, true},
}};

const Traits& TraitsOf(DType dtype) { return kTraits.at(static_cast<size_t>(dtype)); }

}  // namespace

std::string_view DTypeName(DType dtype) { return TraitsOf(dtype).name; }

std::optional<DType> ParseDType(std::string_view name) {
  const std::string lower = AsciiLower(name);
  for (size_t code = 0; code < kTraits.size(); ++code) {
    if (AsciiLower(kTraits[code].name) == lower) return static_cast<DType>(code);
  }
  return std::nullopt;
}

int BitsPerElement(DType dtype) { return TraitsOf(dtype).bits; }

bool IsFloat(DType dtype) { return TraitsOf(dtype).is_float; }

int64_t ElementsPerPack(DType dtype) { return 8 / std::gcd(8, BitsPerElement(dtype)); }

int64_t ByteCount(DType dtype, int64_t elements) {
  const int64_t bits = elements * BitsPerElement(dtype);
  if (bits % 8 != 0) {
    Fail(ErrorKind::kInvalidArgument,
         "{} values of {} do not fill whole bytes. Cut such tensors at multiples of {} values.",
         elements, DTypeName(dtype), ElementsPerPack(dtype));
  }
  return bits / 8;
}

}  // namespace shardkeep
