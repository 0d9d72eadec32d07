#include "train/data/shuffle.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include <gmock/gmock.h>

namespace shardkeep::train {
namespace {

using ::testing::ElementsAre;

std::vector<int64_t> Epoch(uint64_t seed, int64_t size, int64_t epoch) {
  std::vector<int64_t> order(size);
  for (int64_t i = 0; i < size; ++i) order[i] = ShuffledIndex(seed, size, epoch * size + i);
  return order;
}

TEST(ShuffleTest, EachEpochTakesEachSampleOnce) {
  for (const int64_t size : {1, 2, 3, 7, 63, 64, 65, 255, 256, 257, 1000, 4097}) {
    std::vector<int64_t> all(size);
    std::iota(all.begin(), all.end(), 0);
    for (const int64_t epoch : {0, 1, 1000}) {
      std::vector<int64_t> order = Epoch(size, size, epoch);
      std::ranges::sort(order);
      ASSERT_EQ(order, all) << "size " << size << ", epoch " << epoch;
    }
  }
}

TEST(ShuffleTest, AllOrdersOfATinyDatasetAreEquallyLikely) {
  constexpr int kEpochs = 1200;
  for (const auto& [size, orders] : {std::pair{2, 2}, {3, 6}, {4, 24}}) {
    std::map<std::vector<int64_t>, int> counts;
    for (int epoch = 0; epoch < kEpochs; ++epoch) ++counts[Epoch(1, size, epoch)];
    ASSERT_EQ(std::ssize(counts), orders);
    const double expected = double{kEpochs} / orders;
    for (const auto& [order, count] : counts) {
      // The bound is four standard deviations.
      EXPECT_NEAR(count, expected, 4 * std::sqrt(expected));
    }
  }
}

TEST(ShuffleTest, NeighboursInTheFileAreNotNeighboursInTheOrder) {
  constexpr int64_t kSize = 10000;
  const std::vector<int64_t> order = Epoch(5, kSize, 0);
  double distance = 0;
  for (int64_t i = 1; i < kSize; ++i) distance += std::abs(order[i] - order[i - 1]);
  // Random points lie a third apart, and this mean has a standard deviation of 0.002.
  EXPECT_NEAR(distance / kSize / kSize, 1.0 / 3, 0.01);
}

// Runs that were saved by an earlier release go on with the samples that they have not yet seen.
TEST(ShuffleTest, OrderIsTheSameInEveryRelease) {
  EXPECT_THAT(Epoch(1, 8, 0), ElementsAre(3, 1, 5, 7, 6, 0, 2, 4));
  EXPECT_THAT(Epoch(1, 8, 1), ElementsAre(2, 0, 3, 5, 4, 1, 6, 7));
  EXPECT_THAT(Epoch(2, 8, 0), ElementsAre(0, 5, 2, 3, 1, 6, 4, 7));
  EXPECT_EQ(ShuffledIndex(1234, 1'000'003, 5'000'000), 574396);
  EXPECT_EQ(ShuffledIndex(UINT64_MAX, INT64_MAX, INT64_MAX - 1), 8550497422504917279);
}

}  // namespace
}  // namespace shardkeep::train
