// The training state that engine_bench saves and loads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ckpt/model/state_dict.h"

namespace shardkeep::bench {

// One rank's share of GPT-2 (124M) in training: BF16 weights with F32 master weights and both Adam
// moments, which is 14 bytes a parameter. Its memory is ordinary heap whose pages are already
// mapped.
class Gpt2State {
 public:
  // Builds the share of `rank` among `ranks`. Matrices are cut along `matrix_dim`, and vectors
  // along their only dimension.
  Gpt2State(int matrix_dim, int rank, int ranks);

  StateDict& dict() { return dict_; }
  MutableByteSpan memory() { return memory_; }

  // Fill gives each element a value that follows from its tensor and its place there, so IsFilled
  // can check a load into any cut.
  void Fill();
  bool IsFilled() const;
  void Clear();

 private:
  std::vector<std::byte> memory_;
  StateDict dict_;
};

}  // namespace shardkeep::bench
