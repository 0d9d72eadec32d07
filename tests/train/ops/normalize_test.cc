#include <cmath>
#include <utility>

#include <gtest/gtest.h>

#include "tests/train/ops/comparison.h"

namespace shardkeep::train {
namespace {

constexpr std::pair<int64_t, int64_t> kSummedShapes[] = {
    {0, 5}, {1, 1}, {5, 13}, {67, 1031}, {261, 19}};

void CheckNorm(Bench& bench, NormKind kind, int64_t rows, int64_t columns, DType grad_dtype) {
  constexpr float kEpsilon = 0.01F;
  const bool layer = kind == NormKind::kLayer;
  Table shifted = bench.Draw(rows, columns);
  for (double& value : shifted.values) value += 0.5;
  const Operand x = bench.Place(shifted);
  const Operand weight = bench.Random(1, columns);
  const Operand bias = layer ? bench.Random(1, columns) : Operand{};
  const Operand y = bench.Output(rows, columns);
  const Operand dy = bench.Random(rows, columns);
  const Operand dx = bench.Random(rows, columns);
  const Operand weight_grad = bench.Place(bench.Draw(1, columns), grad_dtype);
  const Operand bias_grad = layer ? bench.Place(bench.Draw(1, columns), grad_dtype) : Operand{};
  const Normalization norm = {kind, kEpsilon, x, weight, bias, bench.DenseOutput(rows, 2)};
  bench.ops().Normalize(norm, y);
  bench.ops().NormalizeBackward(norm, dy, dx, weight_grad, bias_grad);

  Table expected_y{rows, columns};
  Table statistics{rows, 2};
  Table expected_dx = dx.host;
  Table expected_weight = weight_grad.host;
  Table expected_bias = bias_grad.host;
  const auto mean_of = [&](const auto& term) {
    double sum = 0;
    for (int64_t j = 0; j < columns; ++j) sum += term(j);
    return sum / static_cast<double>(columns);
  };
  for (int64_t i = 0; i < rows; ++i) {
    const double mean = layer ? mean_of([&](int64_t j) { return x(i, j); }) : 0;
    const double variance = mean_of([&](int64_t j) { return (x(i, j) - mean) * (x(i, j) - mean); });
    const double inverse = 1 / std::sqrt(variance + kEpsilon);
    const auto normal = [&](int64_t j) { return (x(i, j) - mean) * inverse; };
    const auto grad = [&](int64_t j) { return dy(i, j) * weight(0, j); };
    const double through_mean = layer ? mean_of(grad) : 0;
    const double through_variance = mean_of([&](int64_t j) { return grad(j) * normal(j); });
    statistics(i, 0) = mean;
    statistics(i, 1) = inverse;
    for (int64_t j = 0; j < columns; ++j) {
      expected_y(i, j) = normal(j) * weight(0, j) + (layer ? bias(0, j) : 0);
      expected_dx(i, j) += inverse * (grad(j) - through_mean - normal(j) * through_variance);
      expected_weight(0, j) += dy(i, j) * normal(j);
      if (layer) expected_bias(0, j) += dy(i, j);
    }
  }
  bench.Expect("y", y, expected_y, 2);
  bench.Expect("statistics", norm.statistics, statistics, 2);
  bench.Expect("dx", dx, expected_dx, 2);
  bench.Expect("weight_grad", weight_grad, expected_weight, 1 + std::sqrt(rows));
  if (layer) bench.Expect("bias_grad", bias_grad, expected_bias, 1 + std::sqrt(rows));
}

TEST(NormalizeTest, BothKindsMatchWithTheirGradients) {
  OnEveryDevice([](Bench& bench) {
    for (const NormKind kind : {NormKind::kLayer, NormKind::kRms}) {
      for (const auto& [rows, columns] : kSummedShapes)
        CheckNorm(bench, kind, rows, columns, bench.dtype());
      CheckNorm(bench, kind, 33, 48, DType::kF32);
    }
  });
}

TEST(NormalizeTest, BiasGradientGainsTheSumOfTheRows) {
  OnEveryDevice([](Bench& bench) {
    for (const auto& [rows, columns] : kSummedShapes) {
      for (const DType dtype : {DType::kF32, bench.dtype()}) {
        const Operand dy = bench.Random(rows, columns);
        const Operand grad = bench.Place(bench.Draw(1, columns), dtype);
        bench.ops().BiasBackward(dy, grad);
        Table expected = grad.host;
        for (int64_t i = 0; i < rows * columns; ++i) expected(0, i % columns) += dy.host.values[i];
        bench.Expect("grad", grad, expected, 1 + std::sqrt(rows));
      }
    }
  });
}

}  // namespace
}  // namespace shardkeep::train
