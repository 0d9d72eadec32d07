#include "train/data/shuffle.h"

#include <algorithm>
#include <bit>
#include <cassert>

#include "train/device/philox.h"

namespace shardkeep::train {
namespace {

// A resumed run sees the right samples only if the permutation in this file never changes.
constexpr uint32_t kRounds = 10;
// A Feistel network over fewer bits than this favours some permutations.
constexpr int kLeastHalfBits = 3;

// Maps `value` through a permutation, chosen by `key`, of the numbers with 2 · half_bits bits.
uint64_t Feistel(uint64_t key, int half_bits, uint64_t value) {
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  uint64_t left = value >> half_bits;
  uint64_t right = value & mask;
  for (uint32_t round = 0; round < kRounds; ++round) {
    const uint64_t mixed = left ^ (Philox(key, {static_cast<uint32_t>(right), round, 0, 0})[0]);
    left = right;
    right = mixed & mask;
  }
  return left << half_bits | right;
}

}  // namespace

int64_t ShuffledIndex(uint64_t seed, int64_t size, int64_t consumed) {
  assert(size > 0 && consumed >= 0);
  const uint64_t key = DeriveKey(seed, RandomUse::kShuffle, consumed / size);
  const auto last = static_cast<uint64_t>(size - 1);
  const int half_bits = std::max(kLeastHalfBits, (static_cast<int>(std::bit_width(last)) + 1) / 2);
  // Applying the permutation again until the index is in range gives a permutation of [0, size).
  uint64_t index = consumed % size;
  do {
    index = Feistel(key, half_bits, index);
  } while (index > last);
  return static_cast<int64_t>(index);
}

}  // namespace shardkeep::train
