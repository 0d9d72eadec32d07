#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "train/model/layer_environment.h"

namespace shardkeep::train {

// x · W + b, with this rank's part of W.
struct Linear {
  Parameter* weight = nullptr;
  Parameter* bias = nullptr;  // Or null.
  bool inputs_first = false;

  int64_t inputs() const { return weight->sharding.local_shape[inputs_first ? 0 : 1]; }
  int64_t outputs() const { return weight->sharding.local_shape[inputs_first ? 1 : 0]; }

  void Forward(Ops& ops, const Matrix& x, const Matrix& y) const;
  void InputGrad(Ops& ops, const Matrix& dy, bool accumulate, const Matrix& dx) const;
  void AddParameterGrads(Ops& ops, const Matrix& x, const Matrix& dy) const;
};

// Of activations outside the tensor-parallel regions.
class Norm {
 public:
  Norm(LayerEnvironment& env, const Affine& names);

  // Sets `statistics`, for the backward pass.
  Buffer Forward(const Buffer& x, Buffer& statistics) const;
  // Adds to `dx`.
  void Backward(const Matrix& x, const Matrix& statistics, const Matrix& dy,
                const Matrix& dx) const;

 private:
  Normalization OperandsOf(const Matrix& x, const Matrix& statistics) const;

  const LayerEnvironment& env_;
  Parameter* weight_;
  Parameter* bias_;
};

// The way into a tensor-parallel region: linear maps whose outputs are split over the ranks and lie
// side by side. `x` has the tokens that the rank has outside; both passes gather the rest.
class Projection {
 public:
  // Neighbours among `maps` are fused into one product where they can be.
  Projection(LayerEnvironment& env, std::span<const Affine> maps, bool inputs_first);

  Buffer Forward(const Buffer& x) const;
  // Returns the gradient of `x`.
  Buffer Backward(const Buffer& x, const Matrix& dy) const;

 private:
  const LayerEnvironment& env_;
  std::vector<Linear> linears_;
};

}  // namespace shardkeep::train
