// The general form of Cast, in which each tensor can get a dtype of its own.
#pragma once

#include <functional>
#include <optional>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns the dtype that a floating-point tensor is to have, or nothing to leave it as it is.
using DTypeChoice = std::function<std::optional<DType>(const TensorInfo&)>;
using TensorCallback = std::function<void(const TensorInfo&)>;

// Returns a Source that casts each floating-point tensor, as it is read, to the dtype that `choose`
// gives it: F16, BF16, F32 or F64. Values round to nearest even, and aliases follow their targets.
// Throws Error (kInvalidArgument) if `choose` gives any other dtype, or changes that of a tensor of
// 8 bits or fewer, whose scales a cast would ignore.
//
// A read calls `on_overflow`, from any thread, with each tensor in which a finite value has become
// infinite. If the callback throws, the read fails with that exception.
SourcePtr CastEach(SourcePtr source, const DTypeChoice& choose, TensorCallback on_overflow = {});

// Throws Error (kInvalidArgument) unless tensors can be cast to `dtype`.
void CheckCastTarget(DType dtype);

}  // namespace shardkeep
