// A transform that changes the dtype of a Source's floating-point tensors.
#pragma once

#include <functional>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns a Source in which the floating-point tensors of `source` have `dtype`, which must be F16,
// BF16, F32 or F64. If `applies` is given, only the tensors for which it returns true are cast. An
// alias is cast whenever its target is. All other tensors and all objects stay as they are.
//
// Values are converted only when the result is read. They round to nearest even, and a value that
// is too large for `dtype` becomes infinite.
//
// Throws Error (kInvalidArgument) if `dtype` is none of those four. Also throws it if a tensor to
// be cast has 8 bits or fewer, as FP8 has, because the cast would ignore that tensor's scales.
SourcePtr Cast(SourcePtr source, DType dtype,
               const std::function<bool(const TensorInfo&)>& applies = {});

}  // namespace shardkeep
