// transformers names and fuses some weights differently in its files and in a loaded module. These
// functions pair two lists of weights, whichever of the two forms each list has.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/model/tensor.h"
#include "convert/expected/library_names.h"

namespace shardkeep {

// A weight of a loaded module, and the stored tensors that it is made of.
struct ModuleWeight {
  struct Part {
    size_t tensor = 0;  // The stored tensor's index in the list that was given.
    Box box;            // The region of the weight that this part fills.
    // Where the part starts in the stored tensor. If the weight is a stack, this lacks the stack's
    // dimension.
    Dims offset;
  };

  std::string name;
  Dims shape;
  std::vector<Part> parts;
  // If true, the weight has one part, whose last two dimensions are swapped.
  bool is_transposed = false;
};

struct WeightPairs {
  // The weights that both lists have. The shapes of a pair may differ.
  std::vector<std::pair<ModuleWeight, ModuleWeight>> both;
  std::vector<ModuleWeight> only_a;
  std::vector<ModuleWeight> only_b;
};

// Pairs the weights of `a` with those of `b`. Equal names are paired first, and the rest by the
// names that they have once transformers has loaded them.
WeightPairs PairWeights(std::span<const TensorInfo> a, std::span<const TensorInfo> b,
                        const LibraryNames& library);

// Returns the name of the module's weight that the stored tensor `name` goes into.
std::string ModuleNameOf(const std::string& name, const LibraryNames& library);

}  // namespace shardkeep
