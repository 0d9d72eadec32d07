// bfloat16 as bit patterns, and an FP32 master weight as bf16 plus a remainder.
#pragma once

#include <bit>
#include <cstdint>

#include "ckpt/memory/split_weight.h"

namespace shardkeep::train {

constexpr float WidenBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// To nearest even. A NaN stays one.
constexpr uint16_t RoundToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// SplitMaster's `weight` is not always what RoundToBf16 gives. Take both halves from it.
using shardkeep::JoinMaster;
using shardkeep::SplitMaster;
using shardkeep::SplitWeight;

}  // namespace shardkeep::train
