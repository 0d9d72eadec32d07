// bfloat16 as bit patterns, and an FP32 master weight as bf16 plus a remainder.
#pragma once

#include <bit>
#include <cstdint>

namespace shardkeep::train {

constexpr float WidenBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// To nearest even. A NaN stays one.
constexpr uint16_t RoundToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

struct SplitWeight {
  uint16_t weight = 0;
  int16_t remainder = 0;
};

// Ties round away from zero, so `weight` is not always what RoundToBf16 gives. Take both halves
// from here.
constexpr SplitWeight SplitMaster(uint32_t master_bits) {
  return {static_cast<uint16_t>((master_bits + 0x8000) >> 16), static_cast<int16_t>(master_bits)};
}

// The reverse, for every bit pattern.
constexpr uint32_t JoinMaster(SplitWeight split) {
  return (uint32_t{split.weight} << 16) + static_cast<uint32_t>(int32_t{split.remainder});
}

}  // namespace shardkeep::train
