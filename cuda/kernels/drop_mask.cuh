// Draws dropout masks inside a kernel.
#pragma once

#include <cstdint>

#include "cuda/kernels/rows.cuh"
#include "train/device/ops.h"
#include "train/device/philox.h"

namespace shardkeep::cuda {

// A train::Dropout in the form that a kernel takes as an argument.
class DropMask {
 public:
  DropMask() = default;
  explicit DropMask(const train::Dropout& dropout)
      : key_(dropout.key),
        samples_(DataOf<uint32_t>(dropout.samples)),
        positions_(DataOf<uint32_t>(dropout.positions)),
        site_(uint32_t{dropout.site} << 16),
        threshold_(train::DropThreshold(dropout.rate)),
        factor_(1 / (1 - dropout.rate)),
        drops_(dropout.rate > 0) {}

  __device__ bool drops() const { return drops_; }

  // Returns 8 bits of the mask of `row` and `head`. Bit i is what IsKept gives for column 8 · block
  // + i.
  __device__ __forceinline__ uint32_t KeptBits(int64_t row, int head, int64_t block) const {
    const train::PhiloxWords words = Draw(row, head, static_cast<uint32_t>(block));
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if ((words[i / 2] >> (i % 2 * 16) & 0xffff) >= threshold_) bits |= 1U << i;
    }
    return bits;
  }

  // Returns the KeptBits of kBlocks blocks from `first` on, each in one byte of a word.
  template <int kBlocks>
  __device__ __forceinline__ uint32_t KeptBytes(int64_t row, int head, uint32_t first) const {
    uint32_t dropped = 0;
#pragma unroll
    for (int block = kBlocks - 1; block >= 0; --block) {
      const train::PhiloxWords words = Draw(row, head, first + block);
#pragma unroll
      for (int i = kChunk - 1; i >= 0; --i) {
        // One instruction shifts in the sign of the difference.
        dropped = __funnelshift_l((words[i / 2] >> (i % 2 * 16) & 0xffff) - threshold_, dropped, 1);
      }
    }
    return ~dropped;
  }

  __device__ __forceinline__ float Factor(uint32_t bits, int i) const {
    return (bits >> i & 1) != 0 ? factor_ : 0;
  }

 private:
  // Returns what train::Philox does. With that function's 64-bit products, nvcc adds a zero to the
  // high half of each, which is a sixth of the work.
  __device__ __forceinline__ train::PhiloxWords Draw(int64_t row, int head, uint32_t block) const {
    constexpr auto kMultipliers = train::kPhiloxMultipliers;
    constexpr auto kKeySteps = train::kPhiloxKeySteps;
    train::PhiloxWords x = {block, positions_[row], site_ | (head & 0xffff), samples_[row]};
#pragma unroll
    for (uint32_t round = 0; round < train::kPhiloxRounds; ++round) {
      const uint32_t key_low = static_cast<uint32_t>(key_) + round * kKeySteps[0];
      const uint32_t key_high = static_cast<uint32_t>(key_ >> 32) + round * kKeySteps[1];
      x = {__umulhi(kMultipliers[1], x[2]) ^ x[1] ^ key_low, kMultipliers[1] * x[2],
           __umulhi(kMultipliers[0], x[0]) ^ x[3] ^ key_high, kMultipliers[0] * x[0]};
    }
    return x;
  }

  uint64_t key_ = 0;
  const uint32_t* samples_ = nullptr;
  const uint32_t* positions_ = nullptr;
  uint32_t site_ = 0;
  uint32_t threshold_ = 0;
  float factor_ = 1;
  bool drops_ = false;
};

}  // namespace shardkeep::cuda
