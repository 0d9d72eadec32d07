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
    const train::PhiloxWords words = train::Philox(
        key_,
        {static_cast<uint32_t>(block), positions_[row], site_ | (head & 0xffff), samples_[row]});
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if ((words[i / 2] >> (i % 2 * 16) & 0xffff) >= threshold_) bits |= 1U << i;
    }
    return bits;
  }

  __device__ __forceinline__ float Factor(uint32_t bits, int i) const {
    return (bits >> i & 1) != 0 ? factor_ : 0;
  }

 private:
  uint64_t key_ = 0;
  const uint32_t* samples_ = nullptr;
  const uint32_t* positions_ = nullptr;
  uint32_t site_ = 0;
  uint32_t threshold_ = 0;
  float factor_ = 1;
  bool drops_ = false;
};

}  // namespace shardkeep::cuda
