// The frame that the attention and feed-forward sublayers share.
#pragma once

#include <cstdint>
#include <span>

#include "train/model/layers.h"
#include "train/model/projection.h"

namespace shardkeep::train {

// Computes y = x + dropout(output(core(inputs(norm(x))))) as one tensor-parallel region. A subclass
// provides the core, which is attention or an activation.
class Sublayer : public Layer {
 public:
  // `inputs` are those of `spec.inputs` that are applied to x. `site` is the number of the dropout
  // after the output.
  Sublayer(LayerEnvironment& env, const SublayerSpec& spec, std::span<const Affine> inputs,
           uint16_t site);

  Buffer Forward(const Call& call, Buffer x, Saved& saved) const final;
  Buffer Backward(const Call& call, Saved saved, Buffer dy) const final;

 protected:
  const LayerEnvironment& env() const { return env_; }
  int64_t inner_width() const { return output_.inputs(); }

 private:
  // Computes `saved.inner` from `saved.projected`.
  virtual void Core(const Call& call, Saved& saved) const = 0;
  // Returns the gradient of `saved.projected`, given `dinner`, the gradient of `saved.inner`. It
  // may overwrite `dinner`.
  virtual Buffer CoreBackward(const Call& call, Saved& saved, const Matrix& dinner) const = 0;

  void ComputeInner(const Call& call, Saved& saved) const;
  Dropout DropoutOf(const Call& call) const;

  const LayerEnvironment& env_;
  Norm norm_;
  Projection inputs_;
  Linear output_;
  // The output's bias, which is added after the ranks' terms have been summed.
  Parameter* output_bias_;
  uint16_t site_;
};

}  // namespace shardkeep::train
