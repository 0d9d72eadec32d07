#include "ckpt/digest/crc64.h"

#include <utility>

#include <isa-l/crc64.h>

#include "ckpt/digest/crc_copy.h"
#include "ckpt/digest/polynomial.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace shardkeep {
namespace {

using polynomial::kModulus;
using polynomial::kOne;
using polynomial::MultiplyByBits;
using polynomial::TimesX;

// Entry i is x^(8 * 2^i), by which appending 2^i zero bytes multiplies a remainder.
constexpr auto kPowers = [] {
  std::array<uint64_t, 63> powers = {kOne >> 8};
  for (size_t i = 1; i < powers.size(); ++i)
    powers[i] = MultiplyByBits(powers[i - 1], powers[i - 1]);
  return powers;
}();

#if defined(__x86_64__)

// The quotient of x^128 by the polynomial, without its leading term, for Barrett reduction.
constexpr uint64_t kReciprocal = [] {
  uint64_t quotient = 0;
  uint64_t rest = kModulus;
  for (int bit = 0; bit < 64; ++bit, rest = TimesX(rest)) quotient |= (rest & 1) << bit;
  return quotient;
}();

// Returns the terms of a * b from x^64 up, and then those below.
[[gnu::target("pclmul")]] inline std::pair<uint64_t, uint64_t> WideProduct(uint64_t a, uint64_t b) {
  const __m128i product = _mm_clmulepi64_si128(_mm_cvtsi64_si128(static_cast<int64_t>(a)),
                                               _mm_cvtsi64_si128(static_cast<int64_t>(b)), 0);
  const auto low = static_cast<uint64_t>(_mm_cvtsi128_si64(product));
  const auto high = static_cast<uint64_t>(_mm_cvtsi128_si64(_mm_unpackhi_epi64(product, product)));
  return {low << 1, high << 1 | low >> 63};
}

[[gnu::target("pclmul")]] uint64_t MultiplyCarryless(uint64_t a, uint64_t b) {
  const auto [upper, lower] = WideProduct(a, b);
  const uint64_t quotient = upper ^ WideProduct(upper, kReciprocal).first;
  return lower ^ WideProduct(quotient, kModulus).second;
}

#endif

uint64_t Multiply(uint64_t a, uint64_t b) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("pclmul")) return MultiplyCarryless(a, b);
#endif
  return MultiplyByBits(a, b);
}

}  // namespace

uint64_t Crc64(ByteSpan data, uint64_t before) {
  if (data.empty()) return before;
  if (std::ssize(data) >= kKiB && PrefersWideCrc()) return WideCrc64(data, before);
  return crc64_ecma_refl(before, reinterpret_cast<const unsigned char*>(data.data()), data.size());
}

uint64_t CrcRemainder(ByteSpan data) { return ~Crc64(data, ~uint64_t{0}); }

uint64_t ShiftRemainder(uint64_t remainder, int64_t zero_bytes) {
  for (auto left = static_cast<uint64_t>(zero_bytes); left != 0; left &= left - 1) {
    remainder = Multiply(remainder, kPowers[std::countr_zero(left)]);
  }
  return remainder;
}

uint64_t CrcFromRemainder(uint64_t remainder, int64_t size_bytes) {
  return ~(remainder ^ ShiftRemainder(~uint64_t{0}, size_bytes));
}

void RemainderSum::Add(uint64_t remainder, int64_t end) {
  const int64_t distance = end - std::exchange(end_, end);
  if (sum_ != 0) {
    if (factors_[0].distance != distance) std::swap(factors_[0], factors_[1]);
    if (factors_[0].distance != distance) factors_[0] = {distance, ShiftRemainder(kOne, distance)};
    sum_ = Multiply(sum_, factors_[0].value);
  }
  sum_ ^= remainder;
}

uint64_t RemainderSum::Total(int64_t size_bytes) const {
  return ShiftRemainder(sum_, size_bytes - end_);
}

}  // namespace shardkeep
