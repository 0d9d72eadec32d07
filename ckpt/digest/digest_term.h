// Computes a tensor's digest from pieces that are checksummed separately, on any rank.
#pragma once

#include <cstdint>
#include <optional>

#include "ckpt/digest/crc64.h"
#include "ckpt/memory/run_map.h"
#include "ckpt/model/tensor.h"

namespace shardkeep {

// What some bytes of one box contribute to a tensor's digest, the CRC-64/XZ of its row-major bytes.
// The XOR of terms that cover the tensor exactly once is the tensor's CRC remainder (see crc64.h),
// however it was cut. Zeros contribute nothing and duplicates cancel, so a digest says nothing
// about coverage.
class DigestTerm {
 public:
  DigestTerm(const TensorInfo& tensor, const Box& box);

  // Starts a term for the stored form of an object of `size_bytes`.
  explicit DigestTerm(int64_t size_bytes);

  // Adds `data`, the bytes at `position` in the box's own row-major order. They must come after any
  // that were added before. A caller that knows their `remainder` can pass it, which saves a second
  // pass if the box is contiguous.
  void Add(int64_t position, ByteSpan data, std::optional<uint64_t> remainder = std::nullopt);

  uint64_t value() const { return sum_.Total(tensor_bytes_); }

 private:
  RunMap box_to_tensor_;
  int64_t start_;
  int64_t tensor_bytes_;
  RemainderSum sum_;
};

// Returns the term of the whole of `piece`, which may be in strided memory.
uint64_t DigestTermOf(const TensorInfo& tensor, const Piece& piece);

}  // namespace shardkeep
