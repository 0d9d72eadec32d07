// A checksum by which replicas are compared where a device cannot compute a DigestTerm. It needs
// only a product and a sum of integers, which every tensor library has, and it is never stored.
//
// The row-major bytes of a box are padded with zeros to whole rows of signed 32-bit words. The sum
// of a row is that of each word times the key of its column, modulo 2^64, and the fingerprint is
// the CRC-64 of the sums. The keys are odd, so a change of one word always changes its row's sum.
// Any other change keeps the sum for about one choice of keys in 2^32 at worst.
#pragma once

#include <cstdint>
#include <span>

#include "ckpt/model/tensor.h"

namespace shardkeep {

inline constexpr int64_t kFingerprintColumns = 4096;
inline constexpr int64_t kFingerprintRowBytes = 4 * kFingerprintColumns;

// Returns the key of each column.
std::span<const uint64_t> FingerprintKeys();

// Returns the fingerprint of a box whose rows have `row_sums`.
uint64_t FingerprintOfSums(std::span<const uint64_t> row_sums);

// Returns the fingerprint of `piece`, which is on the host and may have any strides.
uint64_t FingerprintOf(DType dtype, const Piece& piece);

}  // namespace shardkeep
