// Conversions between FP32 and the bit patterns of BF16, and the split of an FP32 master weight
// into a BF16 weight and a 16-bit remainder.
#pragma once

#include <bit>
#include <cstdint>

#include "ckpt/memory/split_weight.h"

namespace shardkeep::train {

constexpr float WidenBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds `value` to the nearest BF16, with ties to even. A NaN stays a NaN.
constexpr uint16_t RoundToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// The `weight` that SplitMaster gives is not always what RoundToBf16 gives, so take both the weight
// and the remainder from SplitMaster.
using shardkeep::JoinMaster;
using shardkeep::SplitMaster;
using shardkeep::SplitWeight;

}  // namespace shardkeep::train
