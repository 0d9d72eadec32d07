// Checks and repairs of elements as other tools store them.
#pragma once

#include "ckpt/base/bytes.h"
#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"

namespace shardkeep {

// Within the limits of a tensor, so that its elements and bytes can be counted without overflow.
bool IsPlausibleShape(const Dims& shape);

// These change whole, contiguous elements in place.
void SwapBytes(DType dtype, MutableByteSpan elements);
void Conjugate(DType dtype, MutableByteSpan elements);
void Negate(DType dtype, MutableByteSpan elements);  // For the dtypes that CanNegate.

bool CanNegate(DType dtype);

}  // namespace shardkeep
