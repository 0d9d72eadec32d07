// These tests cover the pure parts of training: buckets, learning-rate schedules, and the
// pipeline's order.
#include <algorithm>
#include <deque>
#include <set>
#include <string>
#include <vector>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "train/optim/bucket_layout.h"
#include "train/optim/schedule.h"
#include "train/strategy/pipeline_schedule.h"

namespace shardkeep::train {
namespace {

TEST(BucketLayoutTest, PlacesParametersAsApexDoes) {
  const BucketLayout layout = LayOutBuckets(std::vector<int64_t>{40, 100, 10}, 4, 2 * 64 * 4, 2);
  EXPECT_EQ(layout.parameters, (std::vector<Range>{{0, 40}, {64, 164}, {192, 202}}));
  EXPECT_EQ(layout.buckets, (std::vector<Range>{{0, 128}, {128, 256}}));
  EXPECT_EQ(ShardOf(layout.buckets[1], 2, 1), (Range{192, 256}));
}

TEST(BucketLayoutTest, ShardsHaveApexsSizesAndTheLastIsShort) {
  const std::vector<int64_t> sizes = {60'000'001};
  EXPECT_EQ(ShardOf(LayOutBuckets(sizes, 4, 100 * kMiB, 8).buckets[0], 8, 0).size(), 3'276'800);
  const BucketLayout layout = LayOutBuckets(sizes, 2, 100 * kMiB, 3);
  EXPECT_EQ(ShardOf(layout.buckets[0], 3, 0).size(), 17'476'224);
  EXPECT_EQ(layout.buckets.back().end, RoundUp(sizes[0], 3 * 64));
}

TEST(ScheduleTest, CorrDiffRampsAndDecaysBySamples) {
  Schedule schedule{
      .kind = Schedule::Kind::kCorrDiff, .lr = 2e-4, .lr_rampup = 1'000'000, .lr_decay = 0.7};
  const std::vector<std::pair<int64_t, double>> rates = {{0, 0},
                                                         {250'000, 5e-5},
                                                         {1'000'000, 2e-4},
                                                         {1'499'999, 2e-4},
                                                         {1'500'000, 1.4e-4},
                                                         {2'000'000, 9.8e-5},
                                                         {3'500'000, 3.3614e-5}};
  for (const auto& [samples, rate] : rates)
    EXPECT_NEAR(schedule.RateAfter(7, samples), rate, 1e-15);
  schedule.lr_rampup = 0;
  EXPECT_NEAR(schedule.RateAfter(2, 750'000), 1.4e-4, 1e-15);
  schedule.lr_decay_rate = 250'000;
  EXPECT_NEAR(schedule.RateAfter(2, 500'000), 9.8e-5, 1e-15);
}

TEST(ScheduleTest, WarmsUpAndThenFallsToItsFloor) {
  const auto rates = [](Schedule::Kind kind) {
    const Schedule schedule{
        .kind = kind, .lr = 5, .warmup_steps = 2, .decay_steps = 5, .min_lr = 1};
    std::vector<double> all(7);
    for (int step = 0; step < 7; ++step) all[step] = schedule.RateAfter(step, 0);
    return all;
  };
  const auto near = [](const std::vector<double>& expected) {
    return ::testing::Pointwise(::testing::DoubleNear(1e-12), expected);
  };
  EXPECT_THAT(rates(Schedule::Kind::kConstant), near({0, 2.5, 5, 5, 5, 5, 5}));
  EXPECT_THAT(rates(Schedule::Kind::kLinear), near({0, 2.5, 5, 11. / 3, 7. / 3, 1, 1}));
  EXPECT_THAT(rates(Schedule::Kind::kCosine), near({0, 2.5, 5, 4, 2, 1, 1}));
}

std::string Spelled(const PipelineShape& shape, int stage) {
  std::string text;
  for (const Unit& unit : OrderOfUnits(shape, stage)) {
    text += fmt::format(" {}{}{:c}", unit.backward ? 'B' : 'F', unit.micro_batch, 'a' + unit.chunk);
  }
  return text.substr(1);
}

TEST(PipelineScheduleTest, HasMegatronsOrder) {
  EXPECT_EQ(Spelled({3, 1, 4}, 0), "F0a F1a F2a B0a F3a B1a B2a B3a");
  EXPECT_EQ(Spelled({3, 1, 4}, 2), "F0a B0a F1a B1a F2a B2a F3a B3a");
  EXPECT_EQ(Spelled({2, 2, 4}, 0),
            "F0a F1a F0b F1b F2a B0b F3a B1b F2b B0a F3b B1a B2b B3b B2a B3a");
  EXPECT_EQ(Spelled({2, 2, 4}, 1),
            "F0a F1a F0b B0b F1b B1b F2a B0a F3a B1a F2b B2b F3b B3b B2a B3a");
  for (int stage = 0; stage < 4; ++stage) {
    const std::vector<Unit> units = OrderOfUnits({4, 2, 8}, stage);
    EXPECT_EQ(std::ranges::find_if(units, &Unit::backward) - units.begin(), 11 - 2 * stage);
  }
}

// Expects the pipeline to finish under the harshest transport, in which a stage does nothing else
// until its peer has reached the same transfer.
void ExpectToRunThrough(const PipelineShape& shape) {
  using Kind = Action::Kind;
  std::vector<std::deque<Action>> plans;
  for (int stage = 0; stage < shape.stages; ++stage) {
    const std::vector<Action> plan = PlanStage(shape, stage);
    plans.emplace_back(plan.begin(), plan.end());
  }
  const int parts = shape.stages * shape.chunks;
  std::set<std::pair<int, Unit>> arrived;
  int computed = 0;
  for (bool moved = true; std::exchange(moved, false);) {
    for (int stage = 0; stage < shape.stages; ++stage) {
      if (plans[stage].empty()) continue;
      const auto [kind, unit, peer] = plans[stage].front();
      const int part = unit.chunk * shape.stages + stage;
      if (kind == Kind::kCompute) {
        ASSERT_EQ(arrived.erase({stage, unit}), part == (unit.backward ? parts - 1 : 0) ? 0 : 1);
        ++computed;
      } else if (kind == Kind::kSend && !plans[peer].empty() &&
                 plans[peer].front().kind == Kind::kReceive && plans[peer].front().peer == stage) {
        const Unit next = plans[peer].front().unit;
        ASSERT_EQ(next.micro_batch, unit.micro_batch);
        ASSERT_EQ(next.backward, unit.backward);
        ASSERT_EQ(next.chunk * shape.stages + peer, part + (unit.backward ? -1 : 1));
        arrived.emplace(peer, next);
        plans[peer].pop_front();
      } else {
        continue;
      }
      plans[stage].pop_front();
      moved = true;
    }
  }
  EXPECT_EQ(computed, parts * shape.micro_batches * (shape.with_backward ? 2 : 1));
  for (const std::deque<Action>& plan : plans) EXPECT_TRUE(plan.empty());
}

TEST(PipelineScheduleTest, NoShapeDeadlocksEvenIfSendsWait) {
  for (int stages = 1; stages <= 6; ++stages) {
    for (int chunks = 1; chunks <= (stages == 1 ? 1 : 3); ++chunks) {
      for (int micro_batches = 1; micro_batches <= 3 * stages + 1; ++micro_batches) {
        SCOPED_TRACE(
            fmt::format("{} stages, {} chunks, {} batches", stages, chunks, micro_batches));
        ExpectToRunThrough({stages, chunks, micro_batches, true});
        ExpectToRunThrough({stages, chunks, micro_batches, false});
      }
    }
  }
}

}  // namespace
}  // namespace shardkeep::train
