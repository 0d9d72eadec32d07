#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ckpt/device/snapshot.h"
#include "ckpt/model/state_dict.h"

namespace shardkeep {

// Remembers a few bytes of each tensor on the host, to notice later that it has been updated. An
// update of all elements shows as soon as it has begun. One of a few elements mostly does not.
class TensorSamples {
 public:
  TensorSamples() = default;

  // Samples the pieces of `state` that `pieces` still refers to, and so not those that it holds
  // copies of. The state and its memory are borrowed.
  TensorSamples(const StateDict& state, std::span<const TypedPiece> pieces);

  // Returns the name of a tensor whose samples have changed.
  std::optional<std::string> FindChanged() const;

 private:
  struct Sample {
    const TensorInfo* tensor = nullptr;
    const Piece* piece = nullptr;
    uint64_t checksum = 0;
  };

  std::vector<Sample> samples_;
};

}  // namespace shardkeep
