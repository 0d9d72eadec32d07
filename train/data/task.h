#pragma once

#include <cstdint>

namespace shardkeep::train {

// What a model learns, and so what its samples are made of.
struct Task {
  enum class Kind : uint8_t {
    kNextToken,
    kMaskedResidues,  // In the vocabulary of proteins.h.
    kSourceToTarget,
  };

  Kind kind = Kind::kNextToken;
  int32_t pad_id = 0;
  // For kSourceToTarget.
  int32_t end_id = 1;
  int32_t start_id = 0;  // The decoder's first input.
};

}  // namespace shardkeep::train
