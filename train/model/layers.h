// The pieces that a chunk of a transformer is a list of. Each declares its parameters as it is
// made.
#pragma once

#include <cstdint>
#include <memory>

#include "train/model/projection.h"
#include "train/model/workshop.h"

namespace shardkeep::train {

class Layer {
 public:
  // What a forward pass leaves for the backward pass. A layer uses the parts that it needs.
  struct Saved {
    Buffer input;
    NormedProjection::Saved projection;
    Buffer projected;
    Buffer inner;
    Buffer log_sums;
  };

  virtual ~Layer() = default;

  virtual Buffer Forward(const Batch& batch, const Pass& pass, Buffer x, Saved& saved) const = 0;
  virtual Buffer Backward(const Batch& batch, const Pass& pass, Saved saved, Buffer dy) const = 0;
};

// From token ids. `table` is the token embedding.
std::unique_ptr<Layer> MakeEmbedding(Workshop& workshop, Parameter& table);

// The two halves of block `index`.
std::unique_ptr<Layer> MakeAttention(Workshop& workshop, int64_t index);
std::unique_ptr<Layer> MakeFeedForward(Workshop& workshop, int64_t index);

// To this rank's columns of the logits. `tied` is its weight, if the rank has that already.
std::unique_ptr<Layer> MakeHead(Workshop& workshop, Parameter* tied);

}  // namespace shardkeep::train
