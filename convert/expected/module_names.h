// transformers names and fuses some weights differently in its files and in its modules. This pairs
// two lists of weights, whichever spelling each has.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/model/tensor.h"
#include "convert/expected/library_names.h"

namespace shardkeep {

// A weight, and the stored tensors that it is made of.
struct ModuleWeight {
  struct Part {
    size_t tensor = 0;  // Its place in the list that was given.
    Box box;            // The part of the weight that it fills.
    Dims offset;        // Where that starts in the tensor, which lacks the dimension of a stack.
  };

  std::string name;
  Dims shape;
  std::vector<Part> parts;
  bool is_transposed = false;  // The last two dimensions are swapped in its only part.
};

struct WeightPairs {
  std::vector<std::pair<ModuleWeight, ModuleWeight>> both;  // Their shapes may differ.
  std::vector<ModuleWeight> only_a;
  std::vector<ModuleWeight> only_b;
};

// Pairs weights of equal names first, and then the rest as the library would load them.
WeightPairs PairWeights(std::span<const TensorInfo> a, std::span<const TensorInfo> b,
                        const LibraryNames& library);

// Returns the name of the module's weight that the stored tensor `name` goes into.
std::string ModuleNameOf(const std::string& name, const LibraryNames& library);

}  // namespace shardkeep
