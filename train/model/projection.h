#pragma once

#include <cstdint>
#include <vector>

#include "train/model/workshop.h"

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

// The way into a tensor-parallel region: a norm, and then linear maps whose outputs are split over
// the ranks and lie side by side.
class NormedProjection {
 public:
  struct Saved {
    Buffer statistics;
    Buffer normed;  // Of the tokens that the rank has outside; backward gathers the rest again.
  };

  // Neighbours among `maps` are fused into one product where they can be.
  NormedProjection(Workshop& workshop, const Affine& norm, const std::vector<Affine>& maps);
  // For the head, whose weights are always [outputs, inputs], and may be declared already.
  NormedProjection(Workshop& workshop, const Affine& norm, const std::string& head,
                   Parameter* tied);

  Buffer Forward(const Matrix& x, Saved& saved) const;
  // Adds to `dx`.
  void Backward(const Matrix& x, const Saved& saved, const Matrix& dy, const Matrix& dx) const;

 private:
  Normalization NormOf(const Matrix& x, const Saved& saved) const;

  const Workshop& workshop_;
  Parameter* norm_weight_;
  Parameter* norm_bias_;
  std::vector<Linear> linears_;
};

}  // namespace shardkeep::train
