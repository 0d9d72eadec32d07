// Says where stored bytes lie in a file.
#pragma once

#include <cstdint>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep {

inline constexpr int64_t kMinBlockBytes = 4 * kKiB;
inline constexpr int64_t kMaxBlockBytes = 64 * kKiB;

// The place in a file of one stored piece or object, with its checksums if the format has them.
struct Extent {
  int64_t offset = 0;
  int64_t size_bytes = 0;
  // The size of the blocks in which the extent is read and checked. It is a power of two, or 1
  // where there is nothing to check.
  int64_t block_bytes = 1;
  std::vector<uint64_t> block_crcs;  // The CRC of each block. The last block may be short.

  Range range() const { return {offset, offset + size_bytes}; }

  // Returns the smallest range of the file, made of whole blocks, that holds `bytes` of the file.
  Range WholeBlocks(Range bytes) const {
    return Intersect(range(), {offset + RoundDown(bytes.begin - offset, block_bytes),
                               offset + RoundUp(bytes.end - offset, block_bytes)});
  }
};

}  // namespace shardkeep
