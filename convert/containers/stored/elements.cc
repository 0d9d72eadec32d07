#include "convert/containers/stored/elements.h"

#include <algorithm>

#include "ckpt/model/limits.h"

namespace shardkeep {
namespace {

// Returns the bytes of one real number of `dtype`. A complex element has two such numbers.
size_t NumberBytes(DType dtype) {
  return dtype == DType::kC64 ? 4 : CeilDiv(BitsPerElement(dtype), 8);
}

void FlipSigns(MutableByteSpan elements, size_t step) {
  for (size_t at = step - 1; at < elements.size(); at += step) elements[at] ^= std::byte{0x80};
}

}  // namespace

bool IsPlausibleShape(const Dims& shape) {
  int64_t room = kMaxElements;
  for (const int64_t extent : shape) {
    if (extent < 0 || extent > room) return false;
    room /= std::max<int64_t>(extent, 1);
  }
  return shape.size() <= kMaxDimensions;
}

void SwapBytes(DType dtype, MutableByteSpan elements) {
  const size_t size = NumberBytes(dtype);
  for (size_t at = 0; at < elements.size(); at += size)
    std::ranges::reverse(elements.subspan(at, size));
}

void Conjugate(DType dtype, MutableByteSpan elements) {
  if (dtype == DType::kC64) FlipSigns(elements, 8);
}

void Negate(DType dtype, MutableByteSpan elements) {
  const size_t size = NumberBytes(dtype);
  if (IsFloat(dtype)) {
    FlipSigns(elements, size);
    return;
  }
  for (size_t at = 0; at < elements.size(); at += size) {
    uint64_t value = 0;
    std::memcpy(&value, &elements[at], size);
    // PyTorch's vector kernels subtract a complex number from zero, which leaves +0 as it is.
    value = dtype == DType::kC64 && value != 0 ? value ^ 0x80000000 : -value;
    std::memcpy(&elements[at], &value, size);
  }
}

bool CanNegate(DType dtype) {
  return dtype != DType::kBool && (!IsFloat(dtype) || BitsPerElement(dtype) > 8);
}

}  // namespace shardkeep
