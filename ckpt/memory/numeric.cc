#include "ckpt/memory/numeric.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "ckpt/base/fail.h"

namespace shardkeep {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Says which bit patterns of a format are infinities or NaNs.
enum class Specials : uint8_t { kIeee, kNanAtTop, kNanAtNegativeZero, kNone };

struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  Specials specials;

  uint64_t sign_bit() const { return uint64_t{1} << (exponent_bits + mantissa_bits); }
  uint64_t infinity() const { return sign_bit() - (uint64_t{1} << mantissa_bits); }
};

SmallFloat FormatOf(DType dtype) {
  using enum Specials;
  switch (dtype) {
    case DType::kF16:
      return {5, 10, 15, kIeee};
    case DType::kBF16:
      return {8, 7, 127, kIeee};
    case DType::kF8E5M2:
      return {5, 2, 15, kIeee};
    case DType::kF8E4M3:
      return {4, 3, 7, kNanAtTop};
    case DType::kF8E4M3Fnuz:
      return {4, 3, 8, kNanAtNegativeZero};
    case DType::kF8E5M2Fnuz:
      return {5, 2, 16, kNanAtNegativeZero};
    case DType::kF6E2M3:
      return {2, 3, 1, kNone};
    case DType::kF6E3M2:
      return {3, 2, 3, kNone};
    case DType::kF4:
      return {2, 1, 1, kNone};
    default:
      Fail(ErrorKind::kInvalidArgument, "{} is not a small float type.", DTypeName(dtype));
  }
}

double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

double DecodeSmall(const SmallFloat& format, uint64_t bits) {
  const uint64_t magnitude = bits & (format.sign_bit() - 1);
  const double sign = (bits & format.sign_bit()) != 0 ? -1 : 1;
  if (format.specials == Specials::kIeee && magnitude >= format.infinity()) {
    return std::copysign(magnitude == format.infinity() ? HUGE_VAL : kNan, sign);
  }
  if ((format.specials == Specials::kNanAtTop && magnitude == format.sign_bit() - 1) ||
      (format.specials == Specials::kNanAtNegativeZero && bits == format.sign_bit())) {
    return kNan;
  }
  const int exponent = std::max(1, static_cast<int>(magnitude >> format.mantissa_bits));
  const uint64_t significand =
      magnitude - (static_cast<uint64_t>(exponent - 1) << format.mantissa_bits);
  return sign * static_cast<double>(significand) *
         PowerOfTwo(exponent - format.bias - format.mantissa_bits);
}

uint64_t RoundToSmall(const SmallFloat& format, double value) {
  const uint64_t sign = std::signbit(value) ? format.sign_bit() : 0;
  if (std::isnan(value))
    return sign | format.infinity() | uint64_t{1} << (format.mantissa_bits - 1);
  value = std::abs(value);
  if (value >= PowerOfTwo(format.bias + 1)) return sign | format.infinity();
  const int exponent =
      std::max(1 - format.bias, static_cast<int>(std::bit_cast<uint64_t>(value) >> 52) - 1023);
  // A significand that rounds up to the next power of two carries into the exponent by itself.
  const auto significand =
      static_cast<uint64_t>(std::nearbyint(value * PowerOfTwo(format.mantissa_bits - exponent)));
  return sign | ((static_cast<uint64_t>(exponent + format.bias - 1) << format.mantissa_bits) +
                 significand);
}

}  // namespace

uint64_t ElementBits(DType dtype, const std::byte* data, int64_t index) {
  const int width = BitsPerElement(dtype);
  const int64_t first_bit = index * width;
  const int shift = static_cast<int>(first_bit % 8);
  uint64_t bits = 0;
  std::memcpy(&bits, data + first_bit / 8, (shift + width + 7) / 8);
  return width < 8 ? (bits >> shift) & ((1U << width) - 1) : bits;
}

long double ValueOfBits(DType dtype, uint64_t bits) {
  switch (dtype) {
    case DType::kBool:
    case DType::kU8:
    case DType::kU16:
    case DType::kU32:
    case DType::kU64:
      return static_cast<long double>(bits);
    case DType::kI8:
    case DType::kI16:
    case DType::kI32:
    case DType::kI64: {
      const int unused = 64 - BitsPerElement(dtype);
      return static_cast<long double>(static_cast<int64_t>(bits << unused) >> unused);
    }
    case DType::kF32:
      return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case DType::kF64:
      return std::bit_cast<double>(bits);
    case DType::kF8E8M0:
      return bits == 0xFF ? kNan : PowerOfTwo(static_cast<int>(bits) - 127);
    default:
      return DecodeSmall(FormatOf(dtype), bits);
  }
}

uint64_t RoundToBits(DType dtype, double value) {
  if (dtype == DType::kF64) return std::bit_cast<uint64_t>(value);
  if (dtype == DType::kF32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  return RoundToSmall(FormatOf(dtype), value);
}

}  // namespace shardkeep
