#include <cmath>
#include <filesystem>
#include <random>

#include "ckpt/native/format/file_names.h"
#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using ::testing::ElementsAre;

class BestStepsTest : public ::testing::Test {
 protected:
  BestStepsTest() { state.Add(Whole("w", {4}), DType::kI64, memory.data()); }

  // Runs a job that resumes if it can, and then saves the steps in `metrics`.
  void Job(const Retention& retention, const StepMetricMap& metrics) {
    RunManager manager(run, context, retention);
    manager.Resume(state);
    for (const auto& [step, metric] : metrics) manager.SaveAsync(step, state, {.metric = metric});
  }

  std::vector<int64_t> OnDisk() { return ListSteps(fs, run); }
  std::optional<int64_t> BestStep() { return RunManager(run, context).BestStep(); }

  void RemoveShards(int64_t step) {
    for (const auto& entry : std::filesystem::directory_iterator(run + "/" + StepName(step))) {
      if (entry.path().extension() == ".h5") std::filesystem::remove(entry.path());
    }
  }

  TempDir directory;
  const std::string run = directory / "run";
  HookedFileSystem fs;
  const Context context{.file_system = &fs, .threads = 1, .on_note = [](const std::string&) {}};
  std::array<int64_t, 4> memory = {};
  StateDict state;
};

TEST_F(BestStepsTest, RetentionKeepsExactlyTheNewestTheMultiplesAndTheBest) {
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    std::filesystem::remove_all(run);
    std::mt19937 rng(seed);
    const auto up_to = [&](int most) { return static_cast<int64_t>(rng() % (most + 1)); };
    const int64_t keep_best = 1 + up_to(2);
    const Retention retention{1 + up_to(1), 4 * up_to(1), keep_best,
                              seed % 2 == 0 ? Best::kMin : Best::kMax};
    RunManager manager(run, context, retention);
    std::set<std::pair<double, int64_t>> ranked;
    for (int64_t step = 1; step <= 12; ++step) {
      // There are few values to choose from, so that ties are common.
      const std::array<std::optional<double>, 6> choices = {std::nullopt, NAN, -0.1, 0, 1e300, 3};
      const std::optional<double> metric = choices.at(up_to(5));
      manager.Save(step, state, {.metric = metric});
      if (metric && !std::isnan(*metric)) ranked.emplace(seed % 2 == 0 ? *metric : -*metric, step);

      std::set<int64_t> expected;
      for (const auto& [key, each] : ranked) {
        if (std::ssize(expected) < keep_best) expected.insert(each);
      }
      for (int64_t each = 1; each <= step; ++each) {
        const bool is_multiple = retention.keep_every > 0 && each % retention.keep_every == 0;
        if (is_multiple || each > step - retention.keep_last) expected.insert(each);
      }
      ASSERT_EQ(manager.Steps(), std::vector(expected.begin(), expected.end()));
      ASSERT_EQ(manager.BestStep().value_or(-1), ranked.empty() ? -1 : ranked.begin()->second);
    }
  }
}

TEST_F(BestStepsTest, ARunRemembersItsRuleUntilAJobChangesIt) {
  Job({.keep_last = 1, .keep_best = 2, .best = Best::kMax}, {{1, 9}, {2, 1}, {3, 8}, {4, 2}});
  Job({.keep_last = 1}, {{5, 3}, {6, {}}});
  Prune(run, {.keep_last = 1}, context);
  EXPECT_THAT(OnDisk(), ElementsAre(1, 3, 6));
  EXPECT_EQ(BestStep(), 1);

  const Retention opposite{.keep_last = 1, .keep_best = 1, .best = Best::kMin};
  for (const Error& error :
       {ErrorOf([&] { Job(opposite, {}); }), ErrorOf([&] { Prune(run, opposite, context); })}) {
    EXPECT_TRUE(Says(error, ErrorKind::kInvalidArgument, {"saved with best = 'max'"}));
  }
  Job({.keep_last = 1, .keep_best = 1}, {{7, 0}});
  EXPECT_THAT(OnDisk(), ElementsAre(1, 7));
  Job({.keep_last = 1, .keep_best = 0}, {{8, 0}});
  EXPECT_THAT(OnDisk(), ElementsAre(8));
}

TEST_F(BestStepsTest, AStepThatIsSavedAgainWithoutAMetricKeepsItsOwn) {
  Job({.keep_last = 1, .keep_best = 1}, {{1, 5}, {2, 1}});
  Job({.keep_last = 1}, {{2, {}}, {3, 4}});
  EXPECT_EQ(BestStep(), 2);
  Job({.keep_last = 1}, {{3, 0.5}});
  EXPECT_THAT(OnDisk(), ElementsAre(3));
}

TEST_F(BestStepsTest, DamagedAndAbandonedStepsPushNoGoodOneOut) {
  Job({}, {{1, 5}, {2, 4}, {3, 1}, {4, 9}, {5, 0}});
  RemoveShards(3);
  RunManager manager(run, context, {.keep_last = 1, .keep_best = 1});
  manager.Resume(state, {}, {.step = 4});
  manager.Save(6, state, {.metric = 8});
  EXPECT_THAT(OnDisk(), ElementsAre(2, 3, 5, 6));
  EXPECT_THAT(manager.Steps(), ElementsAre(2, 6));
  EXPECT_EQ(manager.BestStep(), 2);
}

TEST_F(BestStepsTest, ASaveDoesNotReadAllStepsThatStayAnyway) {
  RunManager manager(run, context, {.keep_last = 1, .keep_every = 2, .keep_best = 1});
  for (int64_t step = 1; step < 12; ++step) manager.Save(step, state, {.metric = step});
  std::atomic<int> reads = 0;
  fs.hook = [&](std::string_view, const std::string& path) {
    if (path.ends_with(StepName(4) + "/manifest")) ++reads;
  };
  manager.Save(12, state, {.metric = 12});
  EXPECT_EQ(reads, 1);  // The one read checks whether it exists.
  EXPECT_THAT(OnDisk(), ElementsAre(1, 2, 4, 6, 8, 10, 12));
}

TEST_F(BestStepsTest, MetricsThatDifferBetweenRanksFailTheSave) {
  const auto job = [&](const Context& own, int rank) {
    RunManager manager(run, own);
    manager.Save(1, state, {.metric = rank == 0 ? NAN : -NAN});
    manager.SaveAsync(2, state, {.metric = rank}).Wait();
  };
  EXPECT_TRUE(
      Says(RanksError(2, job, context), ErrorKind::kInvalidArgument, {"different metrics"}));
  EXPECT_THAT(OnDisk(), ElementsAre(1));
}

}  // namespace
}  // namespace shardkeep::testing
