#pragma once

#include <functional>

#include "ckpt/model/source.h"

namespace shardkeep {

using TensorCallback = std::function<void(const TensorInfo&)>;

// A lazy cast of the floating-point tensors that `applies` accepts, or all, to F16, BF16, F32 or
// F64, rounding to nearest even. Aliases follow their targets. Throws Error (kInvalidArgument) for
// a tensor of 8 bits or fewer: its values mean little without scales, which a cast would ignore.
// `on_overflow` hears once of each tensor in which a finite value has become infinite.
SourcePtr Cast(SourcePtr source, DType dtype,
               const std::function<bool(const TensorInfo&)>& applies = {},
               TensorCallback on_overflow = {});

}  // namespace shardkeep
