#pragma once

#include <string_view>

#include "ckpt/model/dtype.h"

namespace shardkeep::megatron {

// Row-major elements.
struct Elements {
  DType dtype = DType::kF32;
  std::string_view bytes;
};

// Whether the master weights, rounded to the dtype that the model was trained in, are `weights`.
// Those may have been cast since. The three dtypes must be castable.
bool RoundTo(Elements masters, DType trained, Elements weights);

}  // namespace shardkeep::megatron
