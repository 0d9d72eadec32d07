// The linear maps and norms that the layers are built from, with their backward passes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "train/model/layer_environment.h"

namespace shardkeep::train {

// Computes x · W + b, with this rank's part of the weight W. If `inputs_first` is set, W is stored
// as [inputs, outputs].
struct Linear {
  Parameter* weight = nullptr;
  Parameter* bias = nullptr;  // The bias, or null if there is none.
  bool inputs_first = false;

  int64_t inputs() const { return weight->sharding.local_shape[inputs_first ? 0 : 1]; }
  int64_t outputs() const { return weight->sharding.local_shape[inputs_first ? 1 : 0]; }

  void Forward(Ops& ops, const Matrix& x, const Matrix& y) const;
  void InputGrad(Ops& ops, const Matrix& dy, bool accumulate, const Matrix& dx) const;
  void AddParameterGrads(Ops& ops, const Matrix& x, const Matrix& dy) const;
};

// A LayerNorm or an RMSNorm of activations outside the tensor-parallel regions.
class Norm {
 public:
  Norm(LayerEnvironment& env, const Affine& names);

  // Returns the normalized `x`, and sets `statistics` for the backward pass.
  Buffer Forward(const Buffer& x, Buffer& statistics) const;
  // Adds the gradient of `x` to `dx`, and adds to the gradients of the norm's parameters.
  void Backward(const Matrix& x, const Matrix& statistics, const Matrix& dy,
                const Matrix& dx) const;

 private:
  Normalization OperandsOf(const Matrix& x, const Matrix& statistics) const;

  const LayerEnvironment& env_;
  Parameter* weight_;
  Parameter* bias_;
};

// The column-parallel linear maps at the start of a tensor-parallel region. Their outputs are split
// over the ranks, and lie side by side. The input `x` has only the tokens that the rank has outside
// the region, and both passes gather the rest.
class Projection {
 public:
  // Declares the parameters of `maps`. Neighbouring maps are fused into one product where they can
  // be.
  Projection(LayerEnvironment& env, std::span<const Affine> maps, bool inputs_first);

  Buffer Forward(const Buffer& x) const;
  // Adds to the parameters' gradients, and returns the gradient of `x`.
  Buffer Backward(const Buffer& x, const Matrix& dy) const;

 private:
  const LayerEnvironment& env_;
  std::vector<Linear> linears_;
};

}  // namespace shardkeep::train
