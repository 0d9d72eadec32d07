// Splits an FP32 master weight into a bf16 weight and a 16-bit remainder, as apex does.
#pragma once

#include <cstdint>

namespace shardkeep {

struct SplitWeight {
  uint16_t weight = 0;
  int16_t remainder = 0;
};

// Returns both halves of `master_bits`. Ties round away from zero, so `weight` is not always what a
// cast to bf16 gives. So never pair the remainder with a weight from a cast.
constexpr SplitWeight SplitMaster(uint32_t master_bits) {
  return {static_cast<uint16_t>((master_bits + 0x8000) >> 16), static_cast<int16_t>(master_bits)};
}

// Returns the bits of the master weight. It reverses SplitMaster for every bit pattern.
constexpr uint32_t JoinMaster(SplitWeight split) {
  return (uint32_t{split.weight} << 16) + static_cast<uint32_t>(int32_t{split.remainder});
}

}  // namespace shardkeep
