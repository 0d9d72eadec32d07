// Counter-based random numbers. A value depends on what it is for, and never on which rank, thread
// or back end computes it, so there is no generator state to save.
#pragma once

#include <array>
#include <cstdint>

namespace shardkeep::train {

using PhiloxWords = std::array<uint32_t, 4>;

inline constexpr int kPhiloxRounds = 10;
inline constexpr std::array<uint32_t, 2> kPhiloxMultipliers = {0xD2511F53, 0xCD9E8D57};
inline constexpr std::array<uint32_t, 2> kPhiloxKeySteps = {0x9E3779B9, 0xBB67AE85};

// Returns the four random words that the generator Philox4x32-10 gives for `key` and `counter`.
constexpr PhiloxWords Philox(uint64_t key, PhiloxWords counter) {
  // The arrays are copied, since CUDA device code cannot refer to the global arrays.
  constexpr std::array<uint32_t, 2> kMultipliers = kPhiloxMultipliers;
  constexpr std::array<uint32_t, 2> kKeySteps = kPhiloxKeySteps;
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t first = uint64_t{kMultipliers[0]} * counter[0];
    const uint64_t second = uint64_t{kMultipliers[1]} * counter[2];
    counter = {
        static_cast<uint32_t>(second >> 32) ^ counter[1] ^ key_low, static_cast<uint32_t>(second),
        static_cast<uint32_t>(first >> 32) ^ counter[3] ^ key_high, static_cast<uint32_t>(first)};
    key_low += kKeySteps[0];
    key_high += kKeySteps[1];
  }
  return counter;
}

// What a random key is for. The values must never change, or a resumed run would differ from an
// uninterrupted one.
enum class RandomUse : uint8_t { kWeights = 1, kShuffle = 2, kDropout = 3, kCorruption = 4 };

// Returns a separate key for each `use` of a `seed` and each `index`, such as a step or an epoch.
constexpr uint64_t DeriveKey(uint64_t seed, RandomUse use, uint64_t index) {
  const PhiloxWords words =
      Philox(seed, {static_cast<uint32_t>(index), static_cast<uint32_t>(index >> 32),
                    static_cast<uint32_t>(use), 0});
  return uint64_t{words[1]} << 32 | words[0];
}

// Identifies one row of a dropout mask. `site` numbers the dropouts of a model. In attention,
// `position` is the query's and the mask's columns are keys.
struct MaskRow {
  uint64_t key = 0;
  uint16_t site = 0;
  uint16_t head = 0;
  uint32_t sample = 0;
  uint32_t position = 0;
};

// Returns the threshold for a dropout `rate`. An element is dropped if its 16 random bits are less
// than the threshold.
constexpr uint32_t DropThreshold(float rate) { return static_cast<uint32_t>(rate * 65536.0F); }

// Returns whether dropout keeps `column` of `row`. Every back end's dropout must agree with this
// definition. Eight columns share one Philox block.
constexpr bool IsKept(const MaskRow& row, uint32_t column, float rate) {
  const PhiloxWords words =
      Philox(row.key, {column / 8, row.position, uint32_t{row.site} << 16 | row.head, row.sample});
  return (words[column % 8 / 2] >> (column % 2 * 16) & 0xffff) >= DropThreshold(rate);
}

}  // namespace shardkeep::train
