// CRC-64/XZ, and the algebra that lets parts of a message be checksummed apart, in any order.
//
// The "remainder" of some bytes is their CRC without the two inversions. It is linear: that of a
// message is the XOR of the remainders of its parts, each shifted by the bytes that follow it.
#pragma once

#include <array>
#include <cstdint>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Returns the CRC of `data`. To continue a CRC, pass that of the preceding bytes as `before`.
uint64_t Crc64(ByteSpan data, uint64_t before = 0);

uint64_t CrcRemainder(ByteSpan data);

// Returns the remainder of some bytes followed by `zero_bytes` zeros, given the `remainder` of
// those bytes.
uint64_t ShiftRemainder(uint64_t remainder, int64_t zero_bytes);

// Returns the CRC of a message that has this `remainder` and size.
uint64_t CrcFromRemainder(uint64_t remainder, int64_t size_bytes);

// Sums the remainders of parts of one message, which come in ascending order, with or without gaps
// between them. Each part costs a few nanoseconds while the distances between parts repeat.
class RemainderSum {
 public:
  // Adds a part that ends at byte `end` of the message.
  void Add(uint64_t remainder, int64_t end);

  // Returns what the parts contribute to the remainder of a message of `size_bytes`.
  uint64_t Total(int64_t size_bytes) const;

 private:
  struct Factor {
    int64_t distance = -1;
    uint64_t value = 0;
  };

  uint64_t sum_ = 0;
  int64_t end_ = 0;
  std::array<Factor, 2> factors_;  // The factors for the last two distances, the most recent first.
};

}  // namespace shardkeep
