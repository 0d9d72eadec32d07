#include <algorithm>
#include <cmath>

#include <gtest/gtest.h>

#include "tests/train/ops/comparison.h"

namespace shardkeep::train {
namespace {

void CheckEmbedding(Bench& bench, int64_t rows, int64_t table_rows, int64_t columns) {
  constexpr int32_t kFirstId = 4;
  std::vector<int32_t> ids(rows);
  for (int64_t i = 0; i < rows; ++i) ids[i] = static_cast<int32_t>((i * i + i / 3 + 4) % 17);
  const Matrix device_ids = bench.Vector(DType::kI32, ids);
  const Operand table = bench.Random(table_rows, columns);
  const Operand out = bench.Output(rows, columns);
  const Operand sum = bench.Random(rows, columns);
  const Operand dout = bench.Random(rows, columns);
  const Operand grad =
      bench.Place(bench.Draw(table_rows, columns), rows % 2 == 0 ? DType::kF32 : bench.dtype());
  bench.ops().Embed({device_ids, kFirstId, table}, false, out);
  bench.ops().Embed({device_ids, kFirstId, table}, true, sum);
  bench.ops().EmbedBackward({device_ids, kFirstId, grad}, dout);

  Table expected_out{rows, columns};
  Table expected_sum = sum.host;
  Table expected_grad = grad.host;
  for (int64_t i = 0; i < rows; ++i) {
    const int64_t index = ids[i] - kFirstId;
    for (int64_t j = 0; index >= 0 && index < table_rows && j < columns; ++j) {
      expected_out(i, j) = table(index, j);
      expected_sum(i, j) += table(index, j);
      expected_grad(index, j) += dout(i, j);
    }
  }
  bench.Expect("out", out, expected_out, 0);
  bench.Expect("sum", sum, expected_sum);
  bench.Expect("grad", grad, expected_grad, 1 + std::sqrt(rows));
}

TEST(VocabularyTest, EmbeddingUsesOnlyTheRowsThatAreHere) {
  OnEveryDevice([](Bench& bench) {
    CheckEmbedding(bench, 0, 9, 5);
    CheckEmbedding(bench, 1, 1, 1);
    CheckEmbedding(bench, 3, 0, 5);
    CheckEmbedding(bench, 40, 9, 13);
    CheckEmbedding(bench, 901, 11, 131);
  });
}

struct Loss {
  std::vector<double> totals;
  std::vector<Operand> shards;
};

// Runs the loss on `logits`, which are cut into `count` parts of `width` columns and padded with
// NaN.
Loss RunLoss(Bench& bench, const Table& logits, const std::vector<int32_t>& labels, int64_t count,
             int64_t width, bool gradient) {
  const int64_t rows = logits.rows;
  const Matrix statistics = bench.DenseOutput(count * rows, kSoftmaxStatistics);
  Loss loss;
  std::vector<LogitShard> shards;
  for (int64_t first = 0; first < count * width; first += width) {
    const int64_t real = std::clamp<int64_t>(logits.columns - first, 0, width);
    Table part{rows, width};
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < width; ++j) part(i, j) = j < real ? logits(i, first + j) : NAN;
    }
    loss.shards.push_back(bench.Place(part));
    shards.push_back({loss.shards.back(), first, real, bench.Vector(DType::kI32, labels)});
    bench.ops().SummarizeLogits(shards.back(), statistics.Rows(first / width * rows, rows));
  }
  const Matrix totals = bench.Vector<double>(DType::kF64, {10, 20});
  for (const LogitShard& shard : shards) {
    bench.ops().CrossEntropy(shard, statistics, shard.first_id == 0 ? totals : Matrix{}, gradient);
  }
  loss.totals = bench.Elements<double>(totals);
  return loss;
}

void CheckLoss(Bench& bench, int64_t rows, int64_t vocabulary, int64_t shards, int64_t width,
               double bound, bool gradient = true) {
  const Table logits = bench.Random(rows, vocabulary, bound).host;
  std::vector<int32_t> labels(rows);
  for (int64_t i = 0; i < rows; ++i) {
    labels[i] =
        i % 4 == 2 ? kNoLabel : static_cast<int32_t>((vocabulary - 1 + i * 37) % vocabulary);
  }
  const Loss loss = RunLoss(bench, logits, labels, shards, width, gradient);

  double sum = 10;
  double count = 20;
  std::vector<Table> grads(shards, {rows, width});
  for (int64_t i = 0; i < rows; ++i) {
    if (labels[i] == kNoLabel) continue;
    double total = 0;
    for (int64_t j = 0; j < vocabulary; ++j) total += std::exp(logits(i, j));
    sum += std::log(total) - logits(i, labels[i]);
    ++count;
    for (int64_t j = 0; j < vocabulary; ++j) {
      grads[j / width](i, j % width) = std::exp(logits(i, j)) / total - (j == labels[i] ? 1 : 0);
    }
  }
  // The bound allows for the error of exp.
  EXPECT_NEAR(loss.totals[0], sum, 3e-7 * static_cast<double>(rows));
  EXPECT_EQ(loss.totals[1], count);
  for (int64_t i = 0; i < shards; ++i) {
    bench.Expect("logits", loss.shards[i], gradient ? grads[i] : loss.shards[i].host, 0.3);
  }
}

TEST(VocabularyTest, LossMatchesHoweverTheLogitsAreCutAndPadded) {
  OnEveryDevice([](Bench& bench) {
    CheckLoss(bench, 0, 5, 1, 5, 3);
    CheckLoss(bench, 1, 1, 1, 1, 3);
    CheckLoss(bench, 9, 21, 3, 13, 3);
    CheckLoss(bench, 9, 21, 2, 11, 3, false);
    CheckLoss(bench, 9, 21, 2, 11, 300);
    CheckLoss(bench, 70, 1001, 1, 1008, 8);
    CheckLoss(bench, 5, 4111, 1, 4120, 8);
    CheckLoss(bench, 261, 3, 1, 3, 3);
  });
}

TEST(VocabularyTest, NanOrInfinityInALogitReachesLossAndGradient) {
  OnEveryDevice([](Bench& bench) {
    for (const double bad : {NAN, INFINITY}) {
      const Loss loss = RunLoss(bench, {1, 3, {1, 2, bad}}, {0}, 2, 2, true);
      EXPECT_TRUE(std::isnan(loss.totals[0]));
      bench.Expect("gradient", loss.shards[0], {1, 2, {NAN, NAN}});
    }
  });
}

}  // namespace
}  // namespace shardkeep::train
