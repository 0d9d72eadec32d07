#include <array>
#include <bit>
#include <cmath>

#include <gtest/gtest.h>

#include "tests/train/ops/comparison.h"
#include "train/device/bf16.h"

namespace shardkeep::train {
namespace {

using Bits = std::vector<uint32_t>;

enum class Weights : uint8_t { kF32, kBf16, kMaster, kRemainders };
constexpr Weights kAllWeights[] = {Weights::kF32, Weights::kBf16, Weights::kMaster,
                                   Weights::kRemainders};

Segments MakeSegments(Bench& bench, const std::vector<int64_t>& ends,
                      const std::vector<float>& values) {
  return {bench.Vector(DType::kI64, ends), bench.Vector(DType::kF32, values)};
}

class Stepper {
 public:
  Stepper(Bench& bench, const AdamOptions& options)
      : bench_(bench),
        options_(options),
        scalars_(bench.Vector(DType::kI64, std::vector<int64_t>(sizeof(AdamScalars) / 8))) {}

  AdamScalars Prepare(double squares, double divisor) {
    bench_.ops().PrepareAdam(options_, bench_.Vector<double>(DType::kF64, {squares}),
                             bench_.Vector<double>(DType::kF64, {divisor}), scalars());
    return bench_.Elements<AdamScalars>(scalars_)[0];
  }

  void Update(const AdamShard& shard) { bench_.ops().Adam(options_, kRate, scalars(), shard); }

  static constexpr float kRate = 1e-3F;

 private:
  AdamScalars* scalars() const { return static_cast<AdamScalars*>(scalars_.data); }

  Bench& bench_;
  AdamOptions options_;
  Matrix scalars_;
};

// A shard on the host, with the weights as exact as the mode keeps them.
struct State {
  std::vector<float> p;
  std::vector<float> m = std::vector<float>(p.size());
  std::vector<float> v = m;

  AdamShard Upload(Bench& bench, Weights mode) const {
    std::vector<uint16_t> narrow;
    std::vector<int16_t> remainders;
    for (const float master : p) {
      const SplitWeight split = SplitMaster(std::bit_cast<uint32_t>(master));
      narrow.push_back(mode == Weights::kRemainders ? split.weight : RoundToBf16(master));
      remainders.push_back(split.remainder);
    }
    AdamShard shard = {.weights = mode == Weights::kF32 ? bench.Vector(DType::kF32, p)
                                                        : bench.Vector(DType::kBF16, narrow),
                       .exp_avg = bench.Vector(DType::kF32, m),
                       .exp_avg_sq = bench.Vector(DType::kF32, v)};
    if (mode == Weights::kMaster) shard.master = bench.Vector(DType::kF32, p);
    if (mode == Weights::kRemainders) shard.master = bench.Vector(DType::kI16, remainders);
    return shard;
  }
};

void ExpectSameBits(Bench& bench, const AdamShard& a, const AdamShard& b) {
  for (const auto part :
       {&AdamShard::weights, &AdamShard::exp_avg, &AdamShard::exp_avg_sq, &AdamShard::master}) {
    EXPECT_TRUE(bench.Elements<char>(a.*part) == bench.Elements<char>(b.*part));
  }
}

// Returns `x` after a trip through memory, so that no compiler fuses its computation with what
// follows.
float Rounded(float x) {
  const volatile float stored = x;
  return stored;
}

void Step(const AdamOptions& options, const AdamScalars& scalars, float decay, float grad, float& p,
          float& m, float& v) {
  const auto lerp = [](float b, float x, float y) { return std::fma(b, y, std::fma(-b, x, x)); };
  float g = Rounded(grad * scalars.grad_scale);
  if (!options.decoupled_decay) g += Rounded(decay * p);
  m = lerp(options.beta1, g, m);
  v = lerp(options.beta2, g * g, v);
  float u = (m / scalars.correction1) / (std::sqrt(v / scalars.correction2) + options.epsilon);
  if (options.decoupled_decay) u += Rounded(decay * p);
  p -= Rounded(Stepper::kRate * u);
}

// The known vectors were computed from the formulas of apex's DistributedFusedAdam.
TEST(AdamTest, GivesTheKnownVectorsWhereverAnElementLies) {
  constexpr int64_t kSize = 19;
  constexpr uint32_t kKnown[2][2][3] = {
      {{0x3D50E563, 0x39885D94, 0x3F7FBE77}, {0x3CB3658A, 0x39A66E28, 0x3F7FAB83}},
      {{0x3D4CCCD0, 0x39831200, 0x3F7FBDCF}, {0x3CA3D70C, 0x39A3B4F2, 0x3F7FABB3}}};
  OnEveryDevice([&](Bench& bench) {
    for (const bool decoupled : {false, true}) {
      Stepper stepper(bench, {.decoupled_decay = decoupled});
      AdamShard shard = State{std::vector<float>(kSize, 1)}.Upload(bench, Weights::kF32);
      shard.weight_decay = MakeSegments(bench, {kSize}, {0.01F});
      for (const int step : {0, 1}) {
        shard.grads = bench.Place({1, kSize, std::vector<double>(kSize, step == 0 ? 0.5 : -0.25)});
        stepper.Prepare(1, 1);
        stepper.Update(shard);
        const auto& [m, v, p] = kKnown[decoupled ? 1 : 0][step];
        EXPECT_EQ(bench.Elements<uint32_t>(shard.exp_avg), Bits(kSize, m));
        EXPECT_EQ(bench.Elements<uint32_t>(shard.exp_avg_sq), Bits(kSize, v));
        EXPECT_EQ(bench.Elements<uint32_t>(shard.weights), Bits(kSize, p));
      }
    }
  });
}

void CheckSteps(Bench& bench, Weights mode, int64_t size, bool decoupled) {
  SCOPED_TRACE(::testing::Message() << "mode " << static_cast<int>(mode) << ", size " << size);
  const AdamOptions options = {.decoupled_decay = decoupled, .max_grad_norm = 1};
  Stepper stepper(bench, options);
  const std::vector<double> start = bench.Draw(1, size).values;
  State state{{start.begin(), start.end()}};
  AdamShard shard = state.Upload(bench, mode);
  const int64_t middle = size / 3;
  shard.weight_decay = MakeSegments(bench, {middle, middle, size}, {0.1F, 7, 0});
  for (int step = 0; step < 2; ++step) {
    Table values = bench.Draw(1, size);
    if (size > 0) values.values.back() = 1e-18;  // This gives a denormal second moment.
    // One step has gradients that start at an odd address.
    values.values.insert(values.values.begin(), step, 0);
    const Operand grads = bench.Place({1, size + step, values.values});
    shard.grads = grads.Columns(step, size);
    const AdamScalars scalars = stepper.Prepare(50, 3);
    stepper.Update(shard);
    for (int64_t i = 0; i < size; ++i) {
      if (mode == Weights::kBf16) state.p[i] = WidenBf16(RoundToBf16(state.p[i]));
      Step(options, scalars, i < middle ? 0.1F : 0, static_cast<float>(grads(0, step + i)),
           state.p[i], state.m[i], state.v[i]);
    }
  }
  ExpectSameBits(bench, shard, state.Upload(bench, mode));
}

TEST(AdamTest, FollowsTheFormulaBitForBitWithEveryKindOfWeights) {
  OnEveryDevice([](Bench& bench) {
    for (const Weights mode : kAllWeights) {
      for (const int64_t size : {0, 1, 301}) CheckSteps(bench, mode, size, size != 1);
    }
    CheckSteps(bench, Weights::kRemainders, 66001, false);
  });
}

TEST(AdamTest, SkippedStepLeavesEverythingAlone) {
  OnEveryDevice([](Bench& bench) {
    for (const Weights mode : kAllWeights) {
      for (const double squares : {double{NAN}, double{INFINITY}, 1e78}) {
        Stepper stepper(bench, {});
        const State state = {{0.1F, -3.3F}, {1, 2}, {3, 4}};
        AdamShard shard = state.Upload(bench, mode);
        shard.grads = bench.Random(1, 2);
        shard.weight_decay = MakeSegments(bench, {2}, {0.1F});
        stepper.Prepare(1, 1);
        const AdamScalars scalars = stepper.Prepare(squares, 1);
        stepper.Update(shard);
        EXPECT_EQ(scalars.skipped, 1);
        EXPECT_EQ(scalars.step, 1);
        ExpectSameBits(bench, shard, state.Upload(bench, mode));
        EXPECT_EQ(stepper.Prepare(1, 1).step, 2);
      }
    }
  });
}

TEST(AdamTest, ClipsByTheNormOfTheMeanGradient) {
  OnEveryDevice([](Bench& bench) {
    Stepper clipping(bench, {.max_grad_norm = 2});
    const AdamScalars large = clipping.Prepare(400, 4);
    EXPECT_EQ(large.grad_norm, 5);
    EXPECT_FLOAT_EQ(large.grad_scale, 2 / (5 + 1e-6) / 4);
    EXPECT_EQ(large.correction2, 1 - 0.999F);
    EXPECT_EQ(clipping.Prepare(16, 4).grad_scale, 0.25F);

    const AdamScalars plain = Stepper(bench, {.bias_correction = false}).Prepare(400, 0);
    EXPECT_EQ(plain.grad_norm, 20);
    EXPECT_EQ(plain.grad_scale, 1);
    EXPECT_EQ(plain.correction1, 1);
    EXPECT_EQ(plain.correction2, 1);
  });
}

TEST(AdamTest, SumsSquaresByWeightAndSkipsWhatHasNone) {
  OnEveryDevice([](Bench& bench) {
    for (const int64_t size : {0, 1, 37, 70001}) {
      Table values = bench.Draw(1, size, 1e25);  // The squares of these values overflow F32.
      for (int64_t i = size / 3; i < size / 2; ++i) values(0, i) = NAN;
      const Operand x = bench.Place(values);
      const Matrix sum = bench.Vector<double>(DType::kF64, {1e49});
      bench.ops().AddSquares(x, MakeSegments(bench, {size / 3, size / 2, size}, {1, 0, 0.5F}), sum);
      double expected = 1e49;
      for (int64_t i = 0; i < size; ++i) {
        if (!std::isnan(x(0, i))) expected += (i < size / 3 ? 1 : 0.5) * x(0, i) * x(0, i);
      }
      EXPECT_NEAR(bench.Elements<double>(sum)[0] / expected, 1, 1e-12);
      bench.ops().AddSquares(x, MakeSegments(bench, {size}, {1}), sum);
      EXPECT_EQ(std::isnan(bench.Elements<double>(sum)[0]), size > 1);
    }
  });
}

TEST(RemainderTest, GivesTheKnownVectors) {
  constexpr std::array<uint32_t, 3> kKnown[] = {
      {0x3F800000, 0x3F80, 0x0000}, {0x3F807FFF, 0x3F80, 0x7FFF}, {0x3F808000, 0x3F81, 0x8000},
      {0xBF808000, 0xBF81, 0x8000}, {0x3DCCCCCD, 0x3DCD, 0xCCCD}, {0x3FFFFFFF, 0x4000, 0xFFFF},
      {0x7F7FFFFF, 0x7F80, 0xFFFF}, {0x7FFFFFFF, 0x8000, 0xFFFF}};
  std::vector<float> finite;
  for (const auto& [master, weight, remainder] : kKnown) {
    const SplitWeight split = SplitMaster(master);
    EXPECT_EQ(split.weight, weight);
    EXPECT_EQ(static_cast<uint16_t>(split.remainder), remainder);
    EXPECT_EQ(JoinMaster(split), master);
    if (const auto value = std::bit_cast<float>(master); !std::isnan(value))
      finite.push_back(value);
  }
  // With no gradient and no decay, a step only joins each weight with its remainder and splits them
  // again.
  const State state{finite};
  OnEveryDevice([&](Bench& bench) {
    AdamShard shard = state.Upload(bench, Weights::kRemainders);
    shard.grads = bench.Place({1, shard.weights.size()});
    shard.weight_decay = MakeSegments(bench, {shard.weights.size()}, {0});
    Stepper stepper(bench, {});
    stepper.Prepare(0, 1);
    stepper.Update(shard);
    ExpectSameBits(bench, shard, state.Upload(bench, Weights::kRemainders));
  });
}

TEST(LargeRemainderTest, SplitAndJoinAreExactForEveryPattern) {
  for (uint32_t high = 0; high < 0x10000; ++high) {
    uint32_t wrong = 0;
    for (uint32_t low = 0; low < 0x10000; ++low) {
      const uint32_t master = high << 16 | low;
      const uint32_t carry = low >> 15;
      const SplitWeight split = SplitMaster(master);
      wrong |= split.weight ^ ((high + carry) & 0xffff);
      wrong |= static_cast<uint16_t>(split.remainder) ^ low;
      wrong |= JoinMaster(split) ^ master;
    }
    ASSERT_EQ(wrong, 0) << "with the high half " << high;
  }
}

}  // namespace
}  // namespace shardkeep::train
