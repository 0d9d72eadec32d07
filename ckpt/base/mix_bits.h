#pragma once

#include <cstdint>

namespace shardkeep {

// The finalizer of SplitMix64. Sums of its results do not cancel, as those of related inputs could.
constexpr uint64_t MixBits(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

}  // namespace shardkeep
