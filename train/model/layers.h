// The pieces that a chunk of a transformer is a list of. Each declares its parameters as it is
// made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "train/model/layer_environment.h"
#include "train/model/tokens.h"

namespace shardkeep::train {

// One pass of one micro-batch, as a layer sees it.
struct Call {
  const Pass& pass;
  const Tokens& tokens;  // Of the layer's stack.
  // For a decoder that follows an encoder: that one's tokens, its output, and the sum of the
  // output's gradients so far.
  const Tokens& source;
  const Buffer& encoded;
  const Buffer& encoded_grad;
};

class Layer {
 public:
  // What a forward pass leaves for the backward pass. A layer uses the parts that it needs.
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

// Where dropout draws a mask. A resumed run must number these as it did before.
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
  int64_t block = 0;  // 0 for what a stack has only once.

  uint16_t NumberOf(Site site, const TransformerSpec& spec) const;
};

// From token ids.
std::unique_ptr<Layer> MakeEmbedding(LayerEnvironment& env, size_t stack);

// The parts of a block.
std::unique_ptr<Layer> MakeAttention(LayerEnvironment& env, BlockPlace place);
std::unique_ptr<Layer> MakeCrossAttention(LayerEnvironment& env, BlockPlace place,
                                          const SublayerSpec& spec);
std::unique_ptr<Layer> MakeFeedForward(LayerEnvironment& env, BlockPlace place);

std::unique_ptr<Layer> MakeFinalNorm(LayerEnvironment& env, size_t stack);
std::unique_ptr<Layer> MakeTransform(LayerEnvironment& env);
// To this rank's columns of the logits.
std::unique_ptr<Layer> MakeHead(LayerEnvironment& env);

}  // namespace shardkeep::train
