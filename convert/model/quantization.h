// Recognizes quantized weights by their tensors, whether or not a configuration mentions them.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "ckpt/model/tensor.h"

namespace shardkeep {

// A weight that is stored as codes, together with the tensors that say what the codes mean.
struct QuantizedWeight {
  // The name that the weight has in an unquantized model: "fc.weight" for "fc.qweight".
  std::string name;

  // The index of the tensor that holds the codes.
  size_t codes = 0;

  // True if that tensor has a floating-point dtype, but its bits are packed integers. They can look
  // like NaN, and any cast destroys them. FP8 values are real numbers, so this is false for them.
  bool is_packed_in_floats = false;

  // The indices of its scales, zero points, tables and settings. A layer's bias is not among them.
  std::vector<size_t> auxiliaries;
};

// Returns the quantized weights among `tensors`, which are sorted by name as in a Source. No tensor
// belongs to more than one of them. Does no I/O.
//
// An integer matrix counts if scales lie beside it, so buffers such as position ids, counters and
// masks do not. Floats of 8 bits or fewer count with or without scales. The state of an 8-bit
// optimizer has the same structure, so a caller that asks about the model must leave that state out
// of the result.
std::vector<QuantizedWeight> FindQuantizedWeights(std::span<const TensorInfo> tensors);

}  // namespace shardkeep
