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

Norm::Norm(LayerEnvironment& env, const Affine& names)
    : env_(env), weight_(env.Declare({names.weight})), bias_(env.Declare({names.bias})) {}

Normalization Norm::OperandsOf(const Matrix& x, const Matrix& statistics) const {
  const TransformerSpec& spec = env_.spec;
  return {spec.norm, spec.norm_epsilon, x, weight_->weight, WeightOf(bias_), statistics};
}

Buffer Norm::Forward(const Buffer& x, Buffer& statistics) const {
  statistics = env_.memory.Take(DType::kF32, x.extent(), 2);
  Buffer y = env_.memory.TakeLike(x);
  env_.ops.Normalize(OperandsOf(x, statistics), y);
  return y;
}

void Norm::Backward(const Matrix& x, const Matrix& statistics, const Matrix& dy,
                    const Matrix& dx) const {
  env_.ops.NormalizeBackward(OperandsOf(x, statistics), dy, dx, weight_->grad, GradOf(bias_));
}

Projection::Projection(LayerEnvironment& env, std::span<const Affine> maps, bool inputs_first)
    : env_(env) {
  const auto kind_of = [&](const Affine& map) {
    return std::pair(env.split.SharersOf(map.weight), map.bias.empty());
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
    linears_.push_back({env.Declare(weights), env.Declare(biases), inputs_first});
  }
}

Buffer Projection::Forward(const Buffer& x) const {
  const Buffer input = env_.tensor.Enter(x);
  int64_t width = 0;
  for (const Linear& linear : linears_) width += linear.outputs();
  Buffer y = env_.Take(input.extent(), width);
  int64_t column = 0;
  for (const Linear& linear : linears_) {
    linear.Forward(env_.ops, input, y.Columns(column, linear.outputs()));
    column += linear.outputs();
  }
  return y;
}

Buffer Projection::Backward(const Buffer& x, const Matrix& dy) const {
  Ops& ops = env_.ops;
  const Buffer input = env_.tensor.Enter(x);
  Buffer term = env_.memory.TakeLike(input);
  int64_t column = 0;
  for (const Linear& linear : linears_) {
    linear.InputGrad(ops, dy.Columns(column, linear.outputs()), column > 0, term);
    column += linear.outputs();
  }
  TensorParallel::Leaving leaving = env_.tensor.StartLeaving(std::move(term));
  column = 0;
  for (const Linear& linear : linears_) {
    linear.AddParameterGrads(ops, input, dy.Columns(column, linear.outputs()));
    column += linear.outputs();
  }
  return env_.tensor.FinishLeaving(std::move(leaving));
}

}  // namespace shardkeep::train
