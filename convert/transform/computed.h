// Tensors whose elements are computed as they are read.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/model/source.h"

namespace shardkeep {

struct Formula {
  // Fills `out` with a box of the tensor, given the same box of each input. All are row-major, and
  // may be unaligned. Called from several threads.
  using Function =
      std::function<void(const Box& box, std::span<const std::byte* const> inputs, std::byte* out)>;

  std::string name;
  DType dtype = DType::kF32;  // It has whole bytes, as have those of the inputs.
  Dims shape;
  std::vector<size_t> inputs;  // Tensors of the base with that shape, if any.
  Function compute;
};

// `base` without the tensors at `removed`, and with one for each formula. Memory is bounded by the
// options of a read. Throws Error (kInvalidArgument) if a name stands twice.
SourcePtr WithComputed(SourcePtr base, std::vector<Formula> formulas,
                       const std::vector<size_t>& removed);

}  // namespace shardkeep
