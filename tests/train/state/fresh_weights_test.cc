#include <algorithm>
#include <cmath>
#include <numbers>

#include "tests/train/state/stored_state.h"
#include "train/state/starting_point.h"

namespace shardkeep::testing {
namespace {

using FreshWeightsTest = StoredStateTest;
using train::FreshWeights;

TEST_F(FreshWeightsTest, DependOnSeedAndNameButNotOnTheCutOrOtherWeights) {
  const train::ModelSchema schema{
      .weights = {{"a", {37, 3, 11}, 0, 1}, {"b", {37, 3, 11}, 0, 1}, {"ones", {5}, 1, 0}}};
  const SourcePtr fresh = FreshWeights(schema, 7);
  std::vector<TestTensor> whole;
  for (const TensorInfo& tensor : fresh->tensors())
    whole.push_back({tensor.name, DType::kF32, tensor.shape, ReadWhole(*fresh, tensor.name)});
  for (int round = 0; round < 10; ++round) ExpectHolds(fresh, whole);

  EXPECT_NE(whole[0].bytes, whole[1].bytes);
  EXPECT_NE(ReadWhole(*FreshWeights(schema, 8), "model.a"), whole[0].bytes);
  EXPECT_EQ(ReadWhole(*FreshWeights({.weights = {schema.weights[1]}}, 7), "model.b"),
            whole[1].bytes);
  EXPECT_EQ(ValuesOf<float>(*fresh, "model.ones"), std::vector<float>(5, 1));
}

TEST_F(FreshWeightsTest, AreNormalAndUncorrelated) {
  constexpr int64_t kCount = 50'000;
  std::vector<float> values =
      ValuesOf<float>(*FreshWeights({.weights = {{"w", {kCount}, 3, 0.5}}}, 0), "model.w");
  for (float& value : values) value = (value - 3) * 2;
  const double standard_error = 1 / std::sqrt(kCount);
  for (int64_t lag = 1; lag <= 64; ++lag) {
    double sum = 0;
    for (int64_t i = lag; i < kCount; ++i) sum += values[i] * values[i - lag];
    EXPECT_NEAR(sum / kCount, 0, 4 * standard_error) << "lag " << lag;
  }
  std::ranges::sort(values);
  double distance = 0;
  for (int64_t i = 0; i < kCount; ++i) {
    const double below = std::erfc(-values[i] / std::numbers::sqrt2) / 2;
    distance = std::max(distance, std::abs(below - static_cast<double>(i) / kCount));
  }
  // This is Kolmogorov's bound, which one sample in a thousand exceeds.
  EXPECT_LT(distance, 1.95 * standard_error);
}

}  // namespace
}  // namespace shardkeep::testing
