// Checks shapes that come from files, and converts elements from the ways that other tools store
// them.
#pragma once

#include "ckpt/base/bytes.h"
#include "ckpt/model/box.h"
#include "ckpt/model/dtype.h"

namespace shardkeep {

// Returns whether `shape` is within the limits of a tensor, so that its elements and bytes can be
// counted without overflow.
bool IsPlausibleShape(const Dims& shape);

// SwapBytes, Conjugate and Negate change whole, contiguous `elements` of `dtype` in place.
void SwapBytes(DType dtype, MutableByteSpan elements);
void Conjugate(DType dtype, MutableByteSpan elements);
// CanNegate must be true of `dtype`.
void Negate(DType dtype, MutableByteSpan elements);

bool CanNegate(DType dtype);

}  // namespace shardkeep
