// CRC-64/XZ, and the algebra that lets parts of a message be checksummed apart, in any order.
//
// The "remainder" of some bytes is their CRC without the two inversions. It is linear: that of a
// message is the XOR of the remainders of its parts, each shifted by the bytes that follow it.
#pragma once

#include <array>
#include <cstdint>

#include "ckpt/base/bytes.h"

namespace shardkeep {

// Pass the CRC of what came before to continue it.
uint64_t Crc64(ByteSpan data, uint64_t before = 0);

uint64_t CrcRemainder(ByteSpan data);

// The remainder of the same bytes followed by `zero_bytes` zeros.
uint64_t ShiftRemainder(uint64_t remainder, int64_t zero_bytes);

// The CRC of a message of this size and remainder.
uint64_t CrcFromRemainder(uint64_t remainder, int64_t size_bytes);

// Sums parts of one message that come in ascending order, with or without gaps between them.
// Costs a few nanoseconds a part while the distances between parts repeat.
class RemainderSum {
 public:
  // Adds a part that ends at byte `end` of the message.
  void Add(uint64_t remainder, int64_t end);

  // What the parts contribute to the remainder of a message of `size_bytes`.
  uint64_t Total(int64_t size_bytes) const;

 private:
  struct Factor {
    int64_t distance = -1;
    uint64_t value = 0;
  };

  uint64_t sum_ = 0;
  int64_t end_ = 0;
  std::array<Factor, 2> factors_;  // The most recent first.
};

}  // namespace shardkeep
