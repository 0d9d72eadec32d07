// Arithmetic modulo the polynomial of CRC-64/XZ. Polynomials are reflected: bit 63 is the constant
// term, and bit 0 that of x^63.
#pragma once

#include <cstdint>

namespace shardkeep::polynomial {

inline constexpr uint64_t kModulus = 0xC96C5795D7870F42;  // The polynomial without its term x^64.
inline constexpr uint64_t kOne = uint64_t{1} << 63;

constexpr uint64_t TimesX(uint64_t value) { return (value >> 1) ^ ((value & 1) * kModulus); }

constexpr uint64_t MultiplyByBits(uint64_t a, uint64_t b) {
  uint64_t product = 0;
  for (; a != 0; a <<= 1, b = TimesX(b)) product ^= (a >> 63) * b;
  return product;
}

constexpr uint64_t PowerOfX(int exponent) {
  uint64_t power = kOne;
  for (; exponent > 0; --exponent) power = TimesX(power);
  return power;
}

}  // namespace shardkeep::polynomial
