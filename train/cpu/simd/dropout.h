// Dropout on vectors. It makes the same decisions as IsKept in train/device/philox.h, for several
// Philox blocks at once.
#pragma once

#include <cstdint>

#include "train/cpu/kernels.h"
#include "train/cpu/simd/vector.h"

namespace shardkeep::train::SHARDKEEP_ISA {

inline constexpr int64_t kBlockColumns = 8;

struct Blocks {
  Words words[4];
};

SHARDKEEP_INLINE inline Blocks Draw(const MaskRow& row, Words blocks, Words positions,
                                    Words samples) {
  constexpr uint32_t kFirst = kPhiloxMultipliers[0];
  constexpr uint32_t kSecond = kPhiloxMultipliers[1];
  constexpr uint32_t kLowStep = kPhiloxKeySteps[0];
  constexpr uint32_t kHighStep = kPhiloxKeySteps[1];
  Words key_low = Words{} + static_cast<uint32_t>(row.key);
  Words key_high = Words{} + static_cast<uint32_t>(row.key >> 32);
  Blocks x = {{blocks, positions, Words{} + (uint32_t{row.site} << 16 | row.head), samples}};
  for (int round = 0; round < kPhiloxRounds; ++round) {
    x = {{MulHigh(x.words[2], kSecond) ^ (x.words[1] ^ key_low), x.words[2] * kSecond,
          MulHigh(x.words[0], kFirst) ^ (x.words[3] ^ key_high), x.words[0] * kFirst}};
    key_low += kLowStep;
    key_high += kHighStep;
  }
  return x;
}

inline Floats Factors(Words draws, Keep keep) {
  return Ints(draws) < static_cast<int32_t>(keep.threshold) ? Floats{} : Splat(keep.factor);
}

// Implements Kernels::drop. Each lane draws one Philox block of the row.
inline void Drop(const MaskRow& row, int64_t first_column, Keep keep, const float* x, int64_t count,
                 float* y) {
  constexpr int64_t kColumns = kLanes * kBlockColumns;
  Words blocks = {};
  for (uint32_t lane = 0; lane < kLanes; ++lane) {
    blocks[lane] = static_cast<uint32_t>(first_column / kBlockColumns) + lane;
  }
  for (int64_t first = 0; first < count; first += kColumns, blocks += uint32_t{kLanes}) {
    const Blocks drawn = Draw(row, blocks, Words{} + row.position, Words{} + row.sample);
    uint32_t in_order[kLanes * 4];
    for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 4
      for (int word = 0; word < 4; ++word) in_order[lane * 4 + word] = drawn.words[word][lane];
    }
    ForVectors(Least(kColumns, count - first), [&](int64_t i, int64_t n) SHARDKEEP_INLINE {
      const Words draws = Extend(LoadAs<Halves>(in_order + i / 2, kLanes / 2));
      Store(Load(x + first + i, n) * Factors(draws, keep), y + first + i, n);
    });
  }
}

// Implements Kernels::draw_mask. Each lane draws the Philox block of one query.
inline void DrawMask(const ScoreTile& tile, const TileMask& mask, Keep keep, float* factors) {
  const auto [scores, keys, width] = tile;
  for (int64_t key = 0; key < keys; key += kBlockColumns) {
    const Words block = Words{} + static_cast<uint32_t>((mask.first_key + key) / kBlockColumns);
    for (int64_t query = 0; query < width; query += kLanes) {
      const Blocks drawn = Draw(mask.row, block, LoadAs<Words>(mask.positions + query),
                                LoadAs<Words>(mask.samples + query));
#pragma GCC unroll 8
      for (int i = 0; i < kBlockColumns; ++i) {
        if (key + i >= keys) break;
        const Words draws = drawn.words[i / 2] >> (i % 2 * 16) & 0xffff;
        Store(Factors(draws, keep), factors + (key + i) * width + query);
      }
    }
  }
}

}  // namespace shardkeep::train::SHARDKEEP_ISA
