// The layers that a transformer is built from. Each declares its parameters to the LayerEnvironment
// when it is made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "train/model/layer_environment.h"
#include "train/model/tokens.h"

namespace shardkeep::train {

// The inputs that all layers get in one forward or backward pass of one micro-batch.
struct Call {
  const Pass& pass;
  const Tokens& tokens;  // The tokens that the layer's own stack works on.
  // A decoder that follows an encoder also gets the encoder's tokens, the encoder's output, and the
  // sum of that output's gradients so far.
  const Tokens& source;
  const Buffer& encoded;
  const Buffer& encoded_grad;
};

class Layer {
 public:
  // The activations that a forward pass keeps for the backward pass. A layer uses only the fields
  // that it needs.
  struct Saved {
    Buffer input;
    Buffer statistics;
    Buffer normed;
    Buffer projected;
    Buffer projected_source;
    Buffer inner;
    Buffer log_sums;
  };

  virtual ~Layer() = default;

  virtual Buffer Forward(const Call& call, Buffer x, Saved& saved) const = 0;
  virtual Buffer Backward(const Call& call, Saved saved, Buffer dy) const = 0;
};

// The places in a model at which dropout draws a mask. The values must never change, or a resumed
// run would draw other masks.
enum class Site : uint8_t {
  kEmbedding = 0,
  kProbabilities = 1,
  kAfterAttention = 2,
  kAfterFeedForward = 3,
  kFinalNorm = 4,
  kCrossProbabilities = 5,
  kAfterCrossAttention = 6,
  kActivation = 7,
};

struct BlockPlace {
  size_t stack = 0;
  // The block's index in its stack, or 0 for a layer that a stack has only once.
  int64_t block = 0;

  // Returns the number that identifies the dropout at `site` of this block in the whole model.
  uint16_t NumberOf(Site site, const TransformerSpec& spec) const;
};

// Returns the layer that embeds the token ids of `stack`.
std::unique_ptr<Layer> MakeEmbedding(LayerEnvironment& env, size_t stack);

// These return the three sublayers of the block at `place`.
std::unique_ptr<Layer> MakeAttention(LayerEnvironment& env, BlockPlace place);
std::unique_ptr<Layer> MakeCrossAttention(LayerEnvironment& env, BlockPlace place,
                                          const SublayerSpec& spec);
std::unique_ptr<Layer> MakeFeedForward(LayerEnvironment& env, BlockPlace place);

std::unique_ptr<Layer> MakeFinalNorm(LayerEnvironment& env, size_t stack);
// Returns the layer that applies TransformerSpec::transform before the head.
std::unique_ptr<Layer> MakeTransform(LayerEnvironment& env);
// Returns the layer that computes this rank's columns of the logits.
std::unique_ptr<Layer> MakeHead(LayerEnvironment& env);

}  // namespace shardkeep::train
