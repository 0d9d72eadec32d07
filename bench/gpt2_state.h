#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ckpt/model/state_dict.h"

namespace shardkeep::bench {

// One rank's share of GPT-2 (124M) in training: BF16 weights with F32 master weights and both Adam
// moments, 14 bytes a parameter. Its memory is ordinary heap, already touched.
class Gpt2State {
 public:
  // Cuts matrices along `matrix_dim`, and vectors along their only dimension.
  Gpt2State(int matrix_dim, int rank, int ranks);

  StateDict& dict() { return dict_; }
  MutableByteSpan memory() { return memory_; }

  // Each element's value follows from its tensor and its place there, so any cut can be checked.
  void Fill();
  bool IsFilled() const;
  void Clear();

 private:
  std::vector<std::byte> memory_;
  StateDict dict_;
};

}  // namespace shardkeep::bench
