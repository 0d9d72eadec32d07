#include "ckpt/digest/fingerprint.h"

#include <algorithm>
#include <array>
#include <vector>

#include "ckpt/base/mix_bits.h"
#include "ckpt/digest/crc64.h"
#include "ckpt/memory/run_map.h"

namespace shardkeep {

std::span<const uint64_t> FingerprintKeys() {
  static constexpr auto kKeys = [] {
    std::array<uint64_t, kFingerprintColumns> keys = {};
    for (uint64_t i = 0; i < keys.size(); ++i) keys.at(i) = MixBits(i + 1) | 1;
    return keys;
  }();
  return kKeys;
}

uint64_t FingerprintOfSums(std::span<const uint64_t> row_sums) {
  return Crc64(std::as_bytes(row_sums));
}

uint64_t FingerprintOf(DType dtype, const Piece& piece) {
  const RunMap map(dtype, piece.box.shape, piece.strides, RowMajorStrides(piece.box.shape));
  const auto* data = static_cast<const std::byte*>(piece.data);
  const std::span<const uint64_t> keys = FingerprintKeys();
  std::vector<int32_t> row(std::min(kFingerprintColumns, CeilDiv(map.size_bytes(), int64_t{4})));
  std::vector<uint64_t> sums;
  for (int64_t begin = 0; begin < map.size_bytes(); begin += kFingerprintRowBytes) {
    const Range bytes{begin, std::min(map.size_bytes(), begin + kFingerprintRowBytes)};
    if (bytes.size() < kFingerprintRowBytes) std::ranges::fill(row, 0);
    map.Copy(bytes, data + map.FromOffset(begin), reinterpret_cast<std::byte*>(row.data()));
    uint64_t sum = 0;
    for (size_t i = 0; i < row.size(); ++i) sum += static_cast<uint64_t>(row[i]) * keys[i];
    sums.push_back(sum);
  }
  return FingerprintOfSums(sums);
}

}  // namespace shardkeep
