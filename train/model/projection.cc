#include "train/model/projection.h"

#include <utility>

namespace shardkeep::train {

void Linear::Forward(Ops& ops, const Matrix& x, const Matrix& y) const {
  ops.MatMul({.a = x, .b = weight->weight, .transpose_b = !inputs_first, .bias = WeightOf(bias)},
             y);
}

void Linear::InputGrad(Ops& ops, const Matrix& dy, bool accumulate, const Matrix& dx) const {
  ops.MatMul({.a = dy, .b = weight->weight, .transpose_b = inputs_first, .accumulate = accumulate},
             dx);
}

void Linear::AddParameterGrads(Ops& ops, const Matrix& x, const Matrix& dy) const {
  ops.MatMul({.a = inputs_first ? x : dy,
              .b = inputs_first ? dy : x,
              .transpose_a = true,
              .accumulate = true},
             weight->grad);
  if (bias != nullptr) ops.BiasBackward(dy, bias->grad);
}

NormedProjection::NormedProjection(Workshop& workshop, const Affine& norm,
                                   const std::vector<Affine>& maps)
    : workshop_(workshop),
      norm_weight_(workshop.Declare({norm.weight})),
      norm_bias_(workshop.Declare({norm.bias})) {
  const bool inputs_first = workshop.spec.inputs_first;
  const auto kind_of = [&](const Affine& map) {
    return std::pair(workshop.split.SharersOf(map.weight), map.bias.empty());
  };
  for (auto map = maps.begin(); map != maps.end();) {
    std::vector<std::string> weights;
    std::vector<std::string> biases;
    const auto kind = kind_of(*map);
    do {
      weights.push_back(map->weight);
      biases.push_back(map->bias);
      ++map;
    } while (map != maps.end() && !inputs_first && kind_of(*map) == kind);
    linears_.push_back({workshop.Declare(weights), workshop.Declare(biases), inputs_first});
  }
}

NormedProjection::NormedProjection(Workshop& workshop, const Affine& norm, const std::string& head,
                                   Parameter* tied)
    : NormedProjection(workshop, norm, {}) {
  linears_.push_back({tied != nullptr ? tied : workshop.Declare({head})});
}

Normalization NormedProjection::NormOf(const Matrix& x, const Saved& saved) const {
  const DecoderSpec& spec = workshop_.spec;
  return {spec.norm,       spec.norm_epsilon, x, norm_weight_->weight, WeightOf(norm_bias_),
          saved.statistics};
}

Buffer NormedProjection::Forward(const Matrix& x, Saved& saved) const {
  saved = {workshop_.memory.Take(DType::kF32, x.rows, 2), workshop_.memory.TakeLike(x)};
  workshop_.ops.Normalize(NormOf(x, saved), saved.normed);
  const Buffer input = workshop_.tensor.Enter(saved.normed);
  int64_t width = 0;
  for (const Linear& linear : linears_) width += linear.outputs();
  Buffer y = workshop_.Take(input.rows, width);
  int64_t column = 0;
  for (const Linear& linear : linears_) {
    linear.Forward(workshop_.ops, input, y.Columns(column, linear.outputs()));
    column += linear.outputs();
  }
  return y;
}

void NormedProjection::Backward(const Matrix& x, const Saved& saved, const Matrix& dy,
                                const Matrix& dx) const {
  Ops& ops = workshop_.ops;
  const Buffer input = workshop_.tensor.Enter(saved.normed);
  Buffer term = workshop_.memory.TakeLike(input);
  int64_t column = 0;
  for (const Linear& linear : linears_) {
    linear.InputGrad(ops, dy.Columns(column, linear.outputs()), column > 0, term);
    column += linear.outputs();
  }
  TensorParallel::Leaving leaving = workshop_.tensor.StartLeaving(std::move(term));
  column = 0;
  for (const Linear& linear : linears_) {
    linear.AddParameterGrads(ops, input, dy.Columns(column, linear.outputs()));
    column += linear.outputs();
  }
  ops.NormalizeBackward(NormOf(x, saved), workshop_.tensor.FinishLeaving(std::move(leaving)), dx,
                        norm_weight_->grad, GradOf(norm_bias_));
}

}  // namespace shardkeep::train
