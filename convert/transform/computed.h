// Adds tensors to a Source whose elements are computed as they are read.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

// Describes one computed tensor.
struct Formula {
  // Fills `out` with a box of the tensor, given the same box of each input. All are row-major, and
  // may be unaligned. Called from several threads.
  using Function =
      std::function<void(const Box& box, std::span<const std::byte* const> inputs, std::byte* out)>;

  std::string name;
  // An element of this dtype, and of each input's, must have whole bytes.
  DType dtype = DType::kF32;
  Dims shape;
  // The indices of the base's tensors that `compute` gets. Each has `shape`.
  std::vector<size_t> inputs;
  Function compute;
};

// Returns `base` without the tensors at the indices `removed`, and with a tensor for each of
// `formulas`. The options of a read bound its memory. Throws Error (kInvalidArgument) if a name
// occurs twice.
SourcePtr WithComputed(SourcePtr base, std::vector<Formula> formulas,
                       const std::vector<size_t>& removed);

}  // namespace shardkeep
