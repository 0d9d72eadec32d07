#pragma once

#include <cstddef>
#include <vector>

#include "convert/transform/derivation.h"

namespace shardkeep::megatron {

// A box of a tensor whose row-major elements run along the last dimension of a base tensor.
struct FlatPart {
  Box box;
  size_t base = 0;
  Dims start;  // In the base tensor.
};

// For a tensor that `parts` cover. The dtype must have whole bytes.
Derivation::Mapping FlatPartsMapping(DType dtype, std::vector<FlatPart> parts);

}  // namespace shardkeep::megatron
