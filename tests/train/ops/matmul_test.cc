#include <algorithm>
#include <array>
#include <cmath>

#include <gtest/gtest.h>

#include "tests/cuda/gpus.h"
#include "tests/train/ops/comparison.h"

namespace shardkeep::train {
namespace {

enum class Start : uint8_t { kZero, kBias, kOut, kF32Out };

struct Shape {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

void CheckProduct(Bench& bench, Shape shape, int transposes, Start start) {
  const auto [rows, columns, depth] = shape;
  const bool turn_a = (transposes & 1) != 0;
  const bool turn_b = (transposes & 2) != 0;
  SCOPED_TRACE(::testing::Message() << "depth " << depth << ", transposes " << transposes
                                    << ", start " << static_cast<int>(start));
  const Operand a = turn_a ? bench.Random(depth, rows) : bench.Random(rows, depth);
  const Operand b = turn_b ? bench.Random(columns, depth) : bench.Random(depth, columns);
  const Operand bias = start == Start::kBias ? bench.Random(1, columns) : Operand{};
  const bool accumulate = start >= Start::kOut;
  const Operand out = accumulate ? bench.Place(bench.Draw(rows, columns),
                                               start == Start::kOut ? bench.dtype() : DType::kF32)
                                 : bench.Output(rows, columns);
  bench.ops().MatMul({a, b, turn_a, turn_b, bias, accumulate}, out);

  // Real tensor cores cut off bits where FP32 would round, once for every 8 or 16 terms, and the
  // library may add the bias to a rounded product.
  const bool on_tensor_cores =
      testing::TestsCuda() && testing::Emulator() == nullptr && a.dtype == DType::kBF16;
  Table slack{rows, columns};
  Table expected{rows, columns};
  const double* left = a.host.values.data();
  const double* right = b.host.values.data();
  const std::array<int64_t, 2> a_steps = {turn_a ? 1 : depth, turn_a ? rows : 1};
  const std::array<int64_t, 2> b_steps = {turn_b ? depth : 1, turn_b ? 1 : columns};
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      double sum = accumulate ? out(i, j) : bias ? bias(0, j) : 0;
      double largest = 0;
      for (int64_t k = 0, x = i * a_steps[0], y = j * b_steps[0], dx = a_steps[1], dy = b_steps[1];
           k < depth; ++k, x += dx, y += dy) {
        sum += left[x] * right[y];
        largest = std::max(largest, std::abs(sum));
      }
      expected(i, j) = sum;
      if (!on_tensor_cores) continue;
      slack(i, j) = 0x1p-26 * static_cast<double>(depth) * largest +
                    (bias ? 0x1p-8 * std::abs(sum - bias(0, j)) : 0);
    }
  }
  bench.Expect("out", out, expected, 1 + 2 * std::sqrt(depth), slack);
}

TEST(MatMulTest, SmallProductsMatchInEveryForm) {
  OnEveryDevice(
      [](Bench& bench) {
        for (const Shape shape : {Shape{0, 3, 2},
                                  {3, 0, 2},
                                  {2, 3, 0},
                                  {1, 1, 1},
                                  {6, 16, 8},
                                  {11, 17, 9},
                                  {13, 35, 21}}) {
          for (int form = 0; form < 16; ++form) {
            CheckProduct(bench, shape, form % 4, static_cast<Start>(form / 4));
          }
        }
      },
      Subject::kMatMul);
}

TEST(MatMulTest, ProductsMatchPastABlockInEachDirection) {
  OnEveryDevice(
      [](Bench& bench) {
        int turn = 0;
        for (const Shape shape : {Shape{3100, 5, 7}, {7, 19, 3201}, {1, 3110, 5}}) {
          for (int form = 0; form < 4; ++form) {
            CheckProduct(bench, shape, form, static_cast<Start>((form + turn) % 4));
          }
          ++turn;
        }
      },
      Subject::kMatMul);
}

TEST(MatMulTest, ProductsMatchWhenThreadsShareThem) {
  OnEveryDevice(
      [](Bench& bench) {
        CheckProduct(bench, {197, 259, 85}, 2, Start::kBias);
        CheckProduct(bench, {61, 67, 1030}, 1, Start::kOut);
      },
      Subject::kMatMul);
}

// This test would take too long under sanitizers.
TEST(LargeMatMulTest, ProductsMatchWhenWideAndDeep) {
  OnEveryDevice(
      [](Bench& bench) {
        CheckProduct(bench, {7, 3110, 770}, 0, Start::kZero);
        CheckProduct(bench, {1100, 9, 1600}, 3, Start::kF32Out);
      },
      Subject::kMatMul);
}

TEST(MatMulTest, NanReachesItsRowAndNoOther) {
  OnEveryDevice(
      [](Bench& bench) {
        Table a = bench.Draw(9, 5);
        a(4, 2) = NAN;
        const Operand out = bench.Output(9, 19);
        bench.ops().MatMul({bench.Place(a), bench.Place({5, 19})}, out);
        Table expected{9, 19};
        for (int64_t column = 0; column < 19; ++column) expected(4, column) = NAN;
        bench.Expect("out", out, expected, 0);
      },
      Subject::kMatMul);
}

}  // namespace
}  // namespace shardkeep::train
