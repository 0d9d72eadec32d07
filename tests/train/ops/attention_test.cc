#include <sys/mman.h>

#include <algorithm>
#include <cmath>

#include <gtest/gtest.h>

#include "tests/cuda/gpus.h"
#include "tests/train/ops/comparison.h"
#include "train/device/bf16.h"

namespace shardkeep::train {
namespace {

struct Case {
  std::vector<int32_t> lengths;
  int64_t heads = 2;
  int64_t kv_heads = 2;
  int64_t head_size = 8;
  bool causal = true;
  int64_t masked_keys = 0;  // This many keys at the start are hidden, and every fifth after them.
  float rate = 0;
  float scale = 0.7F;
  std::vector<int32_t> key_lengths;  // Empty if the keys have the queries' lengths.
  int32_t leap = 0;            // The positions that each half of a sequence's queries skips first.
  int64_t reach = 0;           // The largest distance that the bias tells apart.
  bool ends_with_nan = false;  // If true, the last query and the last key are NaN throughout.
};

constexpr int64_t kFirstHead = 3;

struct Sums {
  Table values;
  Table slack = values;  // The error that rounding each term's first factor to BF16 may cause.

  void Add(int64_t row, int64_t column, double term) {
    values(row, column) += term;
    slack(row, column) += 0x1p-8 * std::abs(term);
  }
};

class AttentionCheck {
 public:
  AttentionCheck(Bench& bench, const Case& test) : bench_(bench), test_(test) {
    for (const int32_t length : test.lengths) offsets_.push_back(offsets_.back() + length);
    const int64_t tokens = offsets_.back();
    for (const int32_t length : test.key_lengths.empty() ? test.lengths : test.key_lengths) {
      key_offsets_.push_back(key_offsets_.back() + length);
    }
    for (const int32_t length : test.lengths) {
      for (int32_t i = 0; i < length; ++i)
        positions_.push_back(i + test.leap * (i < length / 2 ? 1 : 2));
    }
    Table keys = bench.Draw(key_offsets_.back(), test.kv_heads * test.head_size);
    Table values = bench.Draw(keys.rows, keys.columns);
    visible_.assign(keys.rows, 1);
    for (int64_t row = 0; test.masked_keys > 0 && row < keys.rows; ++row) {
      if (row >= test.masked_keys && row % 5 != 0) continue;
      visible_[row] = 0;
      keys(row, 0) = values(row, 0) = NAN;
    }
    Table queries = bench.Draw(tokens, test.heads * test.head_size);
    if (test.ends_with_nan) {
      for (Table* x : {&queries, &keys, &values}) {
        std::fill(x->values.end() - x->columns, x->values.end(), NAN);
      }
    }
    q_ = bench.Place(queries);
    k_ = bench.Place(keys);
    v_ = bench.Place(values);
    dout_ = bench.Random(tokens, q_.columns);
    mask_ = bench.MakeDropout(tokens, test.rate);
    out_ = dq_ = Sums{{tokens, q_.columns}};
    dk_ = dv_ = Sums{{k_.rows, k_.columns}};
    if (test.reach > 0)
      bias_ = bench.Place(bench.Draw(1, test.heads * (2 * test.reach + 1)), DType::kF32);
    bias_grad_ = bias_.host;
  }

  void Run() {
    const int64_t tokens = q_.rows;
    const auto by_head = [&](const Matrix& row) {
      return row ? Matrix::Dense(row.data, row.dtype, test_.heads, row.columns / test_.heads)
                 : Matrix();
    };
    const Operand bias_grad = bias_ ? bench_.Place(bias_grad_, DType::kF32) : Operand();
    const Attention attention = {
        .q = q_,
        .k = k_,
        .v = v_,
        .head_size = test_.head_size,
        .scale = test_.scale,
        .causal = test_.causal,
        .offsets = bench_.Vector(DType::kI32, offsets_),
        .max_length = tokens,
        .key_offsets =
            test_.key_lengths.empty() ? Matrix() : bench_.Vector(DType::kI32, key_offsets_),
        .max_key_length = k_.rows,
        .positions = test_.leap > 0 ? bench_.Vector(DType::kI32, positions_) : Matrix(),
        .bias = by_head(bias_),
        .bias_grad = by_head(bias_grad),
        .key_mask = test_.masked_keys > 0 ? bench_.Vector(DType::kI32, visible_) : Matrix{},
        .dropout = mask_.dropout,
        .first_head = kFirstHead,
        .log_sums = bench_.DenseOutput(tokens, test_.heads)};
    const Operand out = bench_.Output(tokens, q_.columns);
    const Operand dq = bench_.Output(tokens, q_.columns);
    const Operand dk = bench_.Output(k_.rows, k_.columns);
    const Operand dv = bench_.Output(k_.rows, k_.columns);
    bench_.ops().Attend(attention, out);
    bench_.ops().AttendBackward(attention, out, dout_, dq, dk, dv);

    rounded_out_ = bench_.Fetch(out);
    for (size_t i = 0; i + 1 < offsets_.size(); ++i) {
      for (int64_t row = offsets_[i]; row < offsets_[i + 1]; ++row) {
        for (int64_t head = 0; head < test_.heads; ++head) {
          const int32_t end = key_offsets_[i + 1];
          Query(row, head, key_offsets_[i],
                test_.causal ? std::min(end, key_offsets_[i] + positions_[row] + 1) : end);
        }
      }
    }
    // An error in a score grows with the scale, and the gradients have that as a factor again.
    const double scale = 2 * std::max(1.0F, test_.scale);
    Expect("out", out, out_, scale);
    Expect("dq", dq, dq_, scale * scale);
    Expect("dk", dk, dk_, scale * scale);
    Expect("dv", dv, dv_, 2 * scale);
    // The entries at the two ends of the bias each sum thousands of terms.
    if (bias_) bench_.Expect("bias_grad", bias_grad, bias_grad_, 8 * scale);
  }

 private:
  void Expect(const char* what, const Matrix& x, const Sums& sums, double scale) {
    const bool suits_tensor_cores = bench_.layout() == Bench::Layout::kAligned &&
                                    x.dtype == DType::kBF16 && test_.head_size % 8 == 0 &&
                                    test_.head_size <= 128;
    bench_.Expect(what, x, sums.values, scale, suits_tensor_cores ? sums.slack : Table());
  }

  void Query(int64_t row, int64_t head, int64_t first_key, int64_t end_key) {
    const int64_t size = test_.head_size;
    const int64_t at = head * size;
    const int64_t kv_at = head / (test_.heads / test_.kv_heads) * size;
    const auto dot = [&](const Table& a, const Table& b, int64_t b_row, int64_t b_at) {
      double sum = 0;
      for (int64_t i = 0; i < size; ++i) sum += a(row, at + i) * b(b_row, b_at + i);
      return sum;
    };
    const auto in_bias = [&](int64_t key) {
      return head * (2 * test_.reach + 1) + test_.reach +
             std::clamp(key - first_key - positions_[row], -test_.reach, test_.reach);
    };
    std::vector<double> weights(end_key);
    double total = 0;
    for (int64_t key = first_key; key < end_key; ++key) {
      if (visible_[key] == 0) continue;
      weights[key] = std::exp(test_.scale * dot(q_.host, k_.host, key, kv_at) +
                              (bias_ ? bias_(0, in_bias(key)) : 0));
      total += weights[key];
    }
    // Backward is given the output as it was rounded.
    const double mean_grad = dot(dout_.host, rounded_out_, row, at);
    for (int64_t key = first_key; key < end_key; ++key) {
      if (visible_[key] == 0) continue;
      const double probability = weights[key] / total;
      const double factor = mask_.Factor(row, key - first_key, kFirstHead + head);
      const double score_grad =
          test_.scale * probability * (factor * dot(dout_.host, v_.host, key, kv_at) - mean_grad);
      if (bias_) bias_grad_(0, in_bias(key)) += score_grad / test_.scale;
      for (int64_t i = 0; i < size; ++i) {
        out_.Add(row, at + i, probability * factor * v_(key, kv_at + i));
        dv_.Add(key, kv_at + i, probability * factor * dout_(row, at + i));
        dq_.Add(row, at + i, score_grad * k_(key, kv_at + i));
        dk_.Add(key, kv_at + i, score_grad * q_(row, at + i));
      }
    }
  }

  Bench& bench_;
  const Case& test_;
  std::vector<int32_t> offsets_ = {0};
  std::vector<int32_t> key_offsets_ = {0};
  std::vector<int32_t> positions_;
  std::vector<int32_t> visible_;
  Operand q_, k_, v_, dout_, bias_;
  Table bias_grad_;
  DropoutCase mask_;
  Table rounded_out_;
  Sums out_, dq_, dk_, dv_;
};

void Check(const std::vector<Case>& tests) {
  OnEveryDevice([&](Bench& bench) {
    for (size_t i = 0; i < tests.size(); ++i) {
      SCOPED_TRACE(i);
      AttentionCheck(bench, tests[i]).Run();
    }
  });
}

// Checks cases that are long enough for the tiles of a GPU's tensor cores, in BF16 alone. A block
// there owns 128 or 64 rows, and meets 64 or 32 at a time. A tile is plain if it needs no mask,
// bias or dropout, and a loop of its own takes the plain tiles that a whole tile follows.
void CheckLong(const std::vector<Case>& tests) {
  OnEveryDevice([&](Bench& bench) {
    if (bench.dtype() != DType::kBF16) return;
    if (testing::TestsCuda() && bench.layout() != Bench::Layout::kAligned) return;
    for (size_t i = 0; i < tests.size(); ++i) {
      SCOPED_TRACE(i);
      AttentionCheck(bench, tests[i]).Run();
    }
  });
}

TEST(AttentionTest, MatchesForSequencesOfAnyLength) {
  Check({{.lengths = {}},
         {.lengths = {1}, .head_size = 1},
         {.lengths = {5, 0, 32, 1, 33}, .head_size = 12},
         {.lengths = {17, 3}, .head_size = 35, .causal = false},
         {.lengths = {197, 2}, .head_size = 5}});
}

TEST(AttentionTest, MatchesForTheHeadsOfRealModels) {
  Check({{.lengths = {131, 1}, .kv_heads = 1, .head_size = 64, .rate = 0.1F, .scale = 0.125F},
         {.lengths = {70},
          .heads = 1,
          .kv_heads = 1,
          .head_size = 128,
          .causal = false,
          .rate = 0.1F,
          .scale = 0.1F},
         {.lengths = {3, 37}, .head_size = 80, .masked_keys = 4, .scale = 0.1F},
         {.lengths = {19},
          .heads = 1,
          .kv_heads = 1,
          .head_size = 256,
          .rate = 0.1F,
          .scale = 0.06F}});
}

TEST(AttentionTest, QueryHeadsShareTheirGroupsKeys) {
  Check({{.lengths = {9, 35}, .heads = 6}, {.lengths = {7}, .heads = 3, .kv_heads = 1}});
}

TEST(AttentionTest, MaskedKeysAreUnseenAndBlindQueriesGiveZeros) {
  Check({{.lengths = {4, 21}, .causal = false, .masked_keys = 6},
         {.lengths = {131}, .heads = 1, .kv_heads = 1, .masked_keys = 100}});
}

TEST(AttentionTest, DropoutKeepsWhatPhiloxKeeps) {
  Check({{.lengths = {3, 107}, .kv_heads = 1, .head_size = 4, .rate = 0.3F},
         {.lengths = {13, 11}, .causal = false, .masked_keys = 2, .rate = 0.3F}});
}

TEST(AttentionTest, KeysMayBeOtherTokensThanTheQueries) {
  Check({{.lengths = {5, 0, 70, 3}, .causal = false, .rate = 0.2F, .key_lengths = {101, 4, 1, 0}},
         {.lengths = {0}, .causal = false, .key_lengths = {3}},
         {.lengths = {2}, .causal = false, .key_lengths = {0}},
         {.lengths = {9, 4},
          .kv_heads = 1,
          .causal = false,
          .masked_keys = 3,
          .key_lengths = {7, 40}}});
}

TEST(AttentionTest, CausalQueriesSeeTheKeysUpToTheirPositions) {
  Check({{.lengths = {2, 76, 6},
          .kv_heads = 1,
          .rate = 0.2F,
          .key_lengths = {7, 190, 200},
          .leap = 60},
         {.lengths = {40}, .heads = 1, .kv_heads = 1, .key_lengths = {47}, .leap = 5}});
}

TEST(AttentionTest, BiasGoesByDistanceAndGetsItsGradient) {
  Check({{.lengths = {1, 0, 109, 6}, .causal = false, .rate = 0.2F, .reach = 20},
         {.lengths = {70, 5}, .kv_heads = 1, .masked_keys = 2, .reach = 1},
         {.lengths = {9}, .head_size = 72, .causal = false, .scale = 0.1F, .reach = 128},
         {.lengths = {4, 42}, .key_lengths = {9, 100}, .leap = 27, .reach = 33}});
}

TEST(AttentionTest, ScoresBeyondTheRangeOfExpDoNotOverflow) {
  Check({{.lengths = {110}, .heads = 1, .kv_heads = 1, .scale = 60}});
}

TEST(AttentionTest, PlainTilesMeetTheDiagonalAndTheEnd) {
  CheckLong({{.lengths = {3, 230}, .kv_heads = 1, .head_size = 64, .scale = 0.125F},
             {.lengths = {192}, .heads = 1, .kv_heads = 1, .head_size = 128, .scale = 0.1F},
             {.lengths = {96}, .head_size = 24, .causal = false, .key_lengths = {192}}});
}

TEST(AttentionTest, TileWithOneUnseenKeyIsNotPlain) {
  // The queries 0 and 64 have the positions 62 and 126, each one short of the end of a tile.
  CheckLong({{.lengths = {130}, .heads = 1, .kv_heads = 1, .key_lengths = {254}, .leap = 62}});
}

TEST(AttentionTest, TileThatLacksOneRowReadsNothingOfTheNextSequence) {
  CheckLong({{.lengths = {95, 1},
              .heads = 1,
              .kv_heads = 1,
              .causal = false,
              .key_lengths = {191, 1},
              .ends_with_nan = true},
             {.lengths = {95, 1},
              .heads = 1,
              .kv_heads = 1,
              .head_size = 72,
              .causal = false,
              .scale = 0.1F,
              .ends_with_nan = true}});
}

TEST(AttentionTest, MaskBiasAndDropoutEachReachTheInnerTiles) {
  const Case plain = {
      .lengths = {70}, .heads = 1, .kv_heads = 1, .causal = false, .key_lengths = {135}};
  std::vector<Case> tests(3, plain);
  tests[0].masked_keys = 70;
  tests[1].reach = 40;
  tests[2].rate = 0.3F;
  tests.push_back({.lengths = {140},
                   .heads = 1,
                   .kv_heads = 1,
                   .head_size = 96,
                   .masked_keys = 33,
                   .rate = 0.2F,
                   .scale = 0.1F,
                   .reach = 50});
  CheckLong(tests);
}

TEST(AttentionTest, ScaleMayBeLargeZeroOrNegative) {
  for (const float scale : {60.0F, 0.0F, -0.7F}) {
    SCOPED_TRACE(scale);
    CheckLong({{.lengths = {70},
                .heads = 1,
                .kv_heads = 1,
                .causal = false,
                .scale = scale,
                .key_lengths = {131}}});
  }
}

TEST(AttentionTest, NanInAKeyReachesTheQueriesThatSeeIt) {
  OnEveryDevice([](Bench& bench) {
    const Operand ones = bench.Place({3, 1, {1, 1, 1}});
    const Attention attention = {.q = ones,
                                 .k = bench.Place({3, 1, {1, NAN, 1}}),
                                 .v = ones,
                                 .head_size = 1,
                                 .offsets = bench.Vector<int32_t>(DType::kI32, {0, 3}),
                                 .max_length = 3,
                                 .log_sums = bench.DenseOutput(3, 1)};
    const Operand out = bench.Random(3, 1);
    const Operand dv = bench.Random(3, 1);
    bench.ops().Attend(attention, out);
    bench.ops().AttendBackward(attention, out, ones, bench.Output(3, 1), bench.Output(3, 1), dv);
    bench.Expect("out", out, {3, 1, {1, NAN, NAN}});
    bench.Expect("dv", dv, {3, 1, {NAN, NAN, NAN}});
  });
}

using EmulatorAttentionTest = testing::EmulatorTest;

// Returns the bits of all operands and results of attention over rows that are `stride` elements
// apart. The emulator's kernels can use any memory of the host, and only these rows take up pages.
std::vector<uint16_t> AttendWithStride(int64_t stride) {
  constexpr int32_t kTokens = 200;
  constexpr int64_t kHead = 8;
  constexpr int64_t kColumns = 8 * kHead;
  const size_t size_bytes = kTokens * stride * sizeof(uint16_t);
  void* const memory = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    ADD_FAILURE() << "mmap has refused " << size_bytes << " bytes";
    return {};
  }
  madvise(memory, size_bytes, MADV_NOHUGEPAGE);
  const auto row_at = [&](int64_t row) { return static_cast<uint16_t*>(memory) + row * stride; };
  const auto part = [&](int64_t i) {
    return Matrix::Dense(memory, DType::kBF16, kTokens, stride).Columns(i * kHead, kHead);
  };
  const auto device = testing::OpenGpu();
  Bench bench(*device, DType::kBF16);
  for (int64_t row = 0; row < kTokens; ++row) {
    std::ranges::transform(bench.Draw(1, kColumns).values, row_at(row),
                           [](double x) { return RoundToBf16(static_cast<float>(x)); });
  }
  const Attention attention = {.q = part(0),
                               .k = part(1),
                               .v = part(2),
                               .head_size = kHead,
                               .offsets = bench.Vector<int32_t>(DType::kI32, {0, kTokens}),
                               .max_length = kTokens,
                               .log_sums = bench.DenseOutput(kTokens, 1)};
  bench.ops().Attend(attention, part(3));
  bench.ops().AttendBackward(attention, part(3), part(4), part(5), part(6), part(7));
  bench.Fetch(attention.log_sums);  // This waits for the kernels.
  std::vector<uint16_t> bits;
  for (int64_t row = 0; row < kTokens; ++row)
    bits.insert(bits.end(), row_at(row), row_at(row) + kColumns);
  munmap(memory, size_bytes);
  return bits;
}

TEST_F(EmulatorAttentionTest, RowsBeyondFourBillionElementsGiveTheSameBits) {
  EXPECT_TRUE(AttendWithStride(int64_t{1} << 25) == AttendWithStride(64));
}

}  // namespace
}  // namespace shardkeep::train
