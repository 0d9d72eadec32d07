#include "train/data/packing.h"

#include <algorithm>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "train/data/proteins.h"
#include "train/data/span_corruption.h"
#include "train/data/zig_zag.h"
#include "train/device/ops.h"

namespace shardkeep::train {
namespace {

using ::testing::ElementsAre;

// Returns a pack of sequences of `lengths`. The ids count up from 10, and each is its own label.
TokenPack PackOfLengths(const std::vector<int>& lengths) {
  std::vector<Sample> samples;
  int32_t next = 10;
  for (const int length : lengths) {
    Sample& sample = samples.emplace_back();
    while (std::ssize(sample.ids) < length) sample.ids.push_back(next++);
    sample.labels = sample.ids;
  }
  return Pack(samples, 0).tokens;
}

// The expected shards are those of BioNeMo's example.
TEST(ZigZagTest, GivesTheKnownShards) {
  const TokenPack whole = PackOfLengths({5, 8, 3});
  const TokenPack first = ZigZag(2).Shard(whole, 0, kProteinPad);
  EXPECT_THAT(first.cu_seqlens, ElementsAre(0, 5, 13, 16));
  EXPECT_THAT(first.cu_seqlens_padded, ElementsAre(0, 8, 16, 20));
  EXPECT_THAT(first.ids, ElementsAre(10, 11, 1, 1, 15, 16, 21, 22, 23, 1));
  EXPECT_THAT(first.labels, ElementsAre(10, 11, -100, -100, 15, 16, 21, 22, 23, -100));
  EXPECT_THAT(first.positions, ElementsAre(0, 1, 6, 7, 0, 1, 6, 7, 0, 3));
  EXPECT_THAT(ZigZag(2).Shard(whole, 1, kProteinPad).ids,
              ElementsAre(12, 13, 14, 1, 17, 18, 19, 20, 24, 25));
}

TEST(ZigZagTest, ShardsHoldEachTokenExactlyOnce) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::vector<int> lengths(1 + random() % 6);
    for (int& length : lengths) length = static_cast<int>(1 + random() % 40);
    const auto ranks = static_cast<int>(1 + random() % 8);
    const TokenPack whole = PackOfLengths(lengths);
    std::vector<int32_t> seen;
    for (int rank = 0; rank < ranks; ++rank) {
      const TokenPack shard = ZigZag(ranks).Shard(whole, rank, kProteinPad);
      ASSERT_EQ(std::ssize(shard.ids) * ranks, shard.cu_seqlens_padded.back());
      ASSERT_EQ(shard.masked_shares, whole.masked_shares);
      for (size_t i = 0; i < shard.ids.size(); ++i) {
        ASSERT_EQ(shard.labels[i], shard.ids[i] == kProteinPad ? kNoLabel : shard.ids[i]);
        if (shard.ids[i] == kProteinPad) continue;
        seen.push_back(shard.ids[i]);
        ASSERT_EQ(shard.positions[i], whole.positions[shard.ids[i] - 10]);
      }
    }
    std::ranges::sort(seen);
    ASSERT_EQ(seen, whole.ids);
  }
}

TEST(PackingTest, SampleThatFitsExactlyStaysAndOneThatDoesNotOpensTheNextPack) {
  const auto length_of = [](int64_t i) { return std::array{9, 4, 6, 10, 7, 4, 3}.at(i); };
  EXPECT_THAT(CutIntoPacks({1, 7}, 9, 10, length_of), ElementsAre(1, 3, 4, 5, 7));
  EXPECT_THAT(CutIntoPacks({0, INT64_MAX}, 2, 10, length_of), ElementsAre(0, 1, 3));
}

TEST(MaskingTest, HidesFifteenPercentAtEightyTenTen) {
  std::vector<int32_t> ids(330'000);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(i % kProteinTokens);
  const Sample sample = MaskResidues(ids, 0.15, 5);
  std::vector<double> changed_to(kProteinTokens);
  double labelled = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    const bool has_label = sample.labels[i] != kNoLabel;
    ASSERT_EQ(has_label ? sample.labels[i] : sample.ids[i], ids[i]);
    ASSERT_FALSE(has_label && (ids[i] < kFirstResidue || ids[i] == kMaskedResidue));
    labelled += has_label ? 1 : 0;
    if (sample.ids[i] != ids[i]) ++changed_to[sample.ids[i]];
  }
  // Each bound is about four standard deviations.
  EXPECT_NEAR(labelled / 280'000, 0.15, 0.003);
  EXPECT_NEAR(changed_to.back() / labelled, 0.8 + 0.1 / 33, 0.008);
  changed_to.pop_back();
  EXPECT_NEAR(std::reduce(changed_to.begin(), changed_to.end()) / labelled, 0.1 * 31 / 33, 0.006);
  EXPECT_THAT(changed_to, ::testing::Each(::testing::Gt(70)));
  EXPECT_NE(MaskResidues(ids, 0.15, 6).labels, sample.labels);
}

std::vector<int32_t> Downwards(int32_t first, int count) {
  std::vector<int32_t> ids(count);
  std::iota(ids.rbegin(), ids.rend(), first - count + 1);
  return ids;
}

TEST(SpanCorruptionTest, HasT5sSizesAndSaysWhenSentinelsRunOut) {
  const SpanCorruption usual({.seq_len = 512}, 10'000, Downwards(32099, 100));
  EXPECT_EQ(usual.window(), 568);
  EXPECT_EQ(usual.size().source, 512);
  EXPECT_EQ(usual.size().ids, 114);
  EXPECT_TRUE(testing::Says(
      testing::ErrorOf([] { SpanCorruption({.seq_len = 2048}, 10'000, Downwards(32099, 100)); }),
      ErrorKind::kInvalidArgument, {"100 sentinels", "length to 1809"}));
}

TEST(SpanCorruptionTest, TargetFillsTheSourcesGapsWithTheText) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    const DatasetOptions options = {
        .seq_len = 3 + seed % 70, .mask_rate = 0.05 + seed % 9 * 0.1, .mean_span = 1.0 + seed % 4};
    const SpanCorruption corruption(options, 2 + seed, Downwards(999, 100));
    const std::vector<int32_t> text = Downwards(500, static_cast<int>(corruption.window()));
    const Sample sample = corruption.Apply(text, seed);
    ASSERT_EQ(sample.source.size(), corruption.size().source);
    ASSERT_EQ(sample.labels.size(), corruption.size().ids);
    ASSERT_LE(std::max(sample.source.size(), sample.labels.size()), options.seq_len);
    ASSERT_TRUE(std::equal(sample.ids.begin() + 1, sample.ids.end(), sample.labels.begin()));

    std::vector<int32_t> joined;
    auto target = sample.labels.begin();
    for (int32_t sentinel = 999;
         const int32_t id : std::span(sample.source).first(sample.source.size() - 1)) {
      if (id <= 500) {
        joined.push_back(id);
        continue;
      }
      ASSERT_EQ(id, sentinel--);
      ASSERT_EQ(*target++, id);
      while (*target <= 500 && *target != options.task.end_id) joined.push_back(*target++);
    }
    ASSERT_EQ(joined, text);
    ASSERT_EQ(*target, sample.source.back());
  }
}

}  // namespace
}  // namespace shardkeep::train
