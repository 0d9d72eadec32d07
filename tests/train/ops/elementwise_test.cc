#include <cmath>
#include <numbers>
#include <utility>

#include <gtest/gtest.h>

#include "tests/train/ops/comparison.h"

namespace shardkeep::train {
namespace {

// The last two shapes are longer than a piece of a row, and large enough for several threads.
constexpr std::pair<int64_t, int64_t> kShapes[] = {{0, 5},  {3, 0},    {1, 1},
                                                   {5, 13}, {2, 2061}, {513, 131}};

TEST(ElementwiseTest, CopiesConvertsAndZeroes) {
  OnEveryDevice([](Bench& bench) {
    for (const auto& [rows, columns] : kShapes) {
      Table values = bench.Draw(rows, columns);
      if (rows * columns > 4) {
        values.values[0] = NAN;
        values.values[1] = -INFINITY;
        values.values[2] = 1 + 0x1p-8;  // These values are ties, one to each side.
        values.values[3] = 1 + 0x3p-8;
        values.values[4] = 0x1p-130;
      }
      for (const DType dtype : {DType::kF32, DType::kBF16}) {
        const Operand from = bench.Place(values, dtype);
        const Operand to = bench.Output(rows, columns);
        bench.ops().Copy(from, to);

        const Operand rounded = bench.Place(from.host);
        EXPECT_TRUE(
            bench.Elements<char>(Matrix::Dense(to.data, to.dtype, rows, to.stride)) ==
            bench.Elements<char>(Matrix::Dense(rounded.data, to.dtype, rows, rounded.stride)));
        bench.ops().Zero(to);
        bench.Expect("zeros", to, {rows, columns}, 0);
      }
    }
  });
}

TEST(ElementwiseTest, CopiesAndZeroesLongVectorsOfAnyDtype) {
  OnEveryDevice([](Bench& bench) {
    std::vector<int64_t> values(70001);
    for (size_t i = 0; i < values.size(); ++i) values[i] = ~static_cast<int64_t>(i << 33);
    const Matrix from = bench.Vector(DType::kI64, values);
    const Matrix to = bench.Vector(DType::kI64, std::vector<int64_t>(values.size()));
    bench.ops().Copy(from, to);
    bench.ops().Zero(to.Columns(1, 69999));
    EXPECT_TRUE(bench.Elements<int64_t>(from) == values);
    std::fill(values.begin() + 1, values.end() - 1, 0);
    EXPECT_TRUE(bench.Elements<int64_t>(to) == values);
  });
}

double Apply(Nonlinearity function, double x) {
  switch (function) {
    case Nonlinearity::kGelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Nonlinearity::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
    case Nonlinearity::kRelu:
      return x < 0 ? 0 : x;
    case Nonlinearity::kSilu:
      return x / (1 + std::exp(-x));
  }
  return 0;
}

void CheckActivation(Bench& bench, Activation activation, int64_t rows, int64_t columns,
                     double bound) {
  const auto [function, gated] = activation;
  SCOPED_TRACE(::testing::Message() << "function " << static_cast<int>(function) << " " << gated);
  const Operand x = bench.Random(rows, gated ? 2 * columns : columns, bound);
  const Operand dy = bench.Random(rows, columns);
  const Operand y = bench.Output(rows, columns);
  const Operand dx = rows % 2 == 0 ? bench.Output(rows, x.columns) : x;
  bench.ops().Activate(activation, x, y);
  bench.ops().ActivateBackward(activation, x, dy, dx);

  constexpr double kStep = 1e-6;
  Table expected_y{rows, columns};
  Table expected_dx{rows, x.columns};
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const double up = gated ? x(i, columns + j) : 1;
      const double value = Apply(function, x(i, j));
      const double rise = Apply(function, x(i, j) + kStep) - Apply(function, x(i, j) - kStep);
      expected_y(i, j) = value * up;
      expected_dx(i, j) = dy(i, j) * up * rise / (2 * kStep);
      if (gated) expected_dx(i, columns + j) = dy(i, j) * value;
    }
  }
  bench.Expect("y", y, expected_y, gated ? bound * bound / 4 : bound / 4);
  bench.Expect("dx", dx, expected_dx, gated ? 2 * bound : 2);
}

constexpr Nonlinearity kFunctions[] = {Nonlinearity::kGelu, Nonlinearity::kGeluTanh,
                                       Nonlinearity::kRelu, Nonlinearity::kSilu};

TEST(ElementwiseTest, ActivationsMatchWithTheirDerivatives) {
  OnEveryDevice([](Bench& bench) {
    for (const Nonlinearity function : kFunctions) {
      for (const bool gated : {false, true}) {
        CheckActivation(bench, {function, gated}, 2, 2061, 6);
        CheckActivation(bench, {function, gated}, 5, 13, 200);
      }
    }
    for (const auto& [rows, columns] : kShapes) {
      CheckActivation(bench, {Nonlinearity::kSilu, true}, rows, columns, 6);
    }
  });
}

TEST(ElementwiseTest, ActivationsKeepNanAndInfinity) {
  OnEveryDevice([](Bench& bench) {
    for (const Nonlinearity function : kFunctions) {
      const Operand x = bench.Place({1, 3, {NAN, INFINITY, 0}});
      const Operand y = bench.Output(1, 3);
      bench.ops().Activate({function}, x, y);
      bench.Expect("y", y, x.host, 0);
      const Operand dy = bench.Place({1, 3, {NAN, INFINITY, 0}});
      bench.ops().ActivateBackward({function}, bench.Place({1, 3, {-1, 1, 1}}), dy, y);
      bench.Expect("dx", y, dy.host, 0);
    }
  });
}

void CheckDropAndAdd(Bench& bench, int64_t rows, int64_t columns, int parts,
                     int64_t first_column = 0) {
  SCOPED_TRACE(parts);
  const Operand x = bench.Random(rows, columns);
  const Operand bias = (parts & 1) != 0 ? bench.Random(1, columns) : Operand{};
  const Operand residual = (parts & 2) != 0 ? bench.Random(rows, columns) : Operand{};
  DropoutCase mask = bench.MakeDropout(rows, (parts & 4) != 0 ? 0.6F : 0);
  mask.dropout.first_column = first_column;
  const Operand y = (parts & 8) != 0 ? x : bench.Output(rows, columns);
  bench.ops().DropAndAdd(x, bias, mask.dropout, residual, y);
  Table expected{rows, columns};
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      expected(i, j) = (residual ? residual(i, j) : 0) +
                       (x(i, j) + (bias ? bias(0, j) : 0)) * mask.Factor(i, first_column + j);
    }
  }
  bench.Expect("y", y, expected);
}

TEST(ElementwiseTest, DropoutKeepsWhatPhiloxKeeps) {
  OnEveryDevice([](Bench& bench) {
    for (int parts = 0; parts < 16; ++parts) CheckDropAndAdd(bench, 3, 77, parts);
    for (const auto& [rows, columns] : kShapes) CheckDropAndAdd(bench, rows, columns, 7);
    for (const int64_t first_column : {3, 16, 71}) CheckDropAndAdd(bench, 3, 77, 15, first_column);
  });
}

TEST(ElementwiseTest, ScalesAllRowsAndEachByItself) {
  OnEveryDevice([](Bench& bench) {
    for (const auto& [rows, columns] : kShapes) {
      for (const bool by_row : {false, true}) {
        std::vector<float> factors(rows, 1);
        for (int64_t i = 0; by_row && i < rows; ++i) factors[i] = static_cast<float>(i % 3) * 0.7F;
        const Operand x = bench.Random(rows, columns);
        bench.ops().Scale(x, 0.75F, by_row ? bench.Vector(DType::kF32, factors) : Matrix());
        Table expected = x.host;
        for (int64_t i = 0; i < x.size(); ++i) expected.values[i] *= 0.75 * factors[i / columns];
        bench.Expect("x", x, expected);
      }
    }
  });
}

// The known answers are Random123's kat_vectors for philox4x32 with 10 rounds.
TEST(PhiloxTest, GivesTheKnownAnswers) {
  EXPECT_EQ(Philox(0, {}), (PhiloxWords{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(Philox(~uint64_t{0}, {~0U, ~0U, ~0U, ~0U}),
            (PhiloxWords{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(Philox(0x299f31d0a4093822, {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}),
            (PhiloxWords{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

void CheckRotation(Bench& bench, int64_t rows, int64_t heads, int64_t half, bool back) {
  constexpr int64_t kPositions = 11;
  const Operand table = bench.Place(bench.Draw(kPositions, 2 * half), DType::kF32);
  std::vector<int32_t> positions(rows);
  for (int64_t i = 0; i < rows; ++i) positions[i] = static_cast<int32_t>((7 * i + 3) % kPositions);
  const Operand x = bench.Random(rows, heads * 2 * half);
  bench.ops().Rotate(x, bench.Vector(DType::kI32, positions), table, back);
  Table expected{rows, x.columns};
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < x.columns; ++j) {
      const double cosine = table(positions[i], j % half);
      const double sine = table(positions[i], half + j % half) * (back ? -1 : 1);
      const double partner = j / half % 2 == 0 ? -x(i, j + half) : x(i, j - half);
      expected(i, j) = x(i, j) * cosine + partner * sine;
    }
  }
  bench.Expect("x", x, expected);
}

TEST(ElementwiseTest, RotatesEachHeadByItsRowsPosition) {
  OnEveryDevice([](Bench& bench) {
    CheckRotation(bench, 0, 2, 4, false);
    CheckRotation(bench, 1, 1, 1, false);
    CheckRotation(bench, 5, 3, 6, true);
    CheckRotation(bench, 600, 3, 19, false);
  });
}

}  // namespace
}  // namespace shardkeep::train
