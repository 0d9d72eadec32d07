// The training objectives that the trainer knows.
#pragma once

#include <cstdint>

namespace shardkeep::train {

// What a model learns to predict, which decides how its samples are made.
struct Task {
  enum class Kind : uint8_t {
    kNextToken,
    kMaskedResidues,  // Masked language modelling, in the vocabulary of proteins.h.
    kSourceToTarget,
  };

  Kind kind = Kind::kNextToken;
  int32_t pad_id = 0;
  // The token that ends a source and a target, for kSourceToTarget.
  int32_t end_id = 1;
  int32_t start_id = 0;  // The decoder's first input, for kSourceToTarget.
};

}  // namespace shardkeep::train
