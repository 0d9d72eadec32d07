// A hash of one 64-bit integer.
#pragma once

#include <cstdint>

namespace shardkeep {

// Returns `value` hashed by the finalizer of SplitMix64. Sums of the results do not cancel, as sums
// of related inputs could.
constexpr uint64_t MixBits(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

}  // namespace shardkeep
