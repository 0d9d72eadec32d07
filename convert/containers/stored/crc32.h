// The CRC-32 of zip archives.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep {

uint32_t Crc32(ByteSpan data);

// Puts together the CRC of some bytes from parts that come in any order, and may overlap. Safe
// from any thread.
class PiecewiseCrc32 {
 public:
  explicit PiecewiseCrc32(int64_t size_bytes) : size_bytes_(size_bytes) {}

  // Returns true for the one part that completes it. Once the parts are too scattered, one that
  // touches no other is dropped, and stays among the gaps.
  bool Add(int64_t offset, ByteSpan data);

  bool IsStarted() const;
  std::vector<Range> Gaps() const;
  std::optional<uint32_t> Result() const;  // Empty while there are gaps.

 private:
  struct Part {
    int64_t end = 0;
    uint32_t crc = 0;
  };

  std::vector<Range> GapsIn(Range range) const;
  void Insert(Range range, uint32_t crc);

  int64_t size_bytes_;
  mutable std::mutex mutex_;
  std::map<int64_t, Part> parts_;  // By where they begin. No two touch.
  int64_t covered_bytes_ = 0;
};

}  // namespace shardkeep
