// Reads a tensor whose parts are stored flattened inside other tensors, as in an optimizer's
// buckets.
#pragma once

#include <cstddef>
#include <vector>

#include "convert/transform/derivation.h"

namespace shardkeep::megatron {

// A box of a derived tensor. Its elements, in row-major order, lie one after another along the last
// dimension of the base Source's tensor number `base`.
struct FlatPart {
  Box box;
  size_t base = 0;
  Dims start;  // The position of the first element in the base tensor.
};

// Returns the mapping for a derived tensor that `parts` cover. An element of `dtype` must have
// whole bytes.
Derivation::Mapping FlatPartsMapping(DType dtype, std::vector<FlatPart> parts);

}  // namespace shardkeep::megatron
