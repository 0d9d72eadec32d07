// Computes the CRC-32 that zip archives use.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep {

uint32_t Crc32(ByteSpan data);

// Returns what the range `part` of a message of `size_bytes` contributes to the message's CRC,
// given the part's own `crc`. The XOR of the terms of parts that cover the message once is its own
// term.
uint32_t Crc32Term(uint32_t crc, Range part, int64_t size_bytes);

// Computes the CRC-32 of `size_bytes` bytes from parts that arrive in any order and may overlap. It
// is safe to use from any thread.
class PiecewiseCrc32 {
 public:
  explicit PiecewiseCrc32(int64_t size_bytes) : size_bytes_(size_bytes) {}

  // Adds the bytes `data` at `offset`, and returns true if this call completes the CRC. To bound
  // memory, a part that touches no other is dropped once there are too many, and remains a gap.
  bool Add(int64_t offset, ByteSpan data);

  bool IsStarted() const;
  bool HasDropped() const;
  // Returns the ranges of bytes that have not been added yet.
  std::vector<Range> Gaps() const;
  // Returns the CRC, or nothing while there are gaps.
  std::optional<uint32_t> Result() const;
  // Returns the ranges that have been added, each with its own CRC.
  std::vector<std::pair<Range, uint32_t>> Parts() const;

  void Clear();

 private:
  struct Part {
    int64_t end = 0;
    uint32_t crc = 0;
  };

  std::vector<Range> GapsIn(Range range) const;
  void Insert(Range range, uint32_t crc);

  int64_t size_bytes_;
  mutable std::mutex mutex_;
  std::map<int64_t, Part> parts_;  // The parts by their first offset. No two of them touch.
  int64_t covered_bytes_ = 0;
  bool has_dropped_ = false;
};

}  // namespace shardkeep
