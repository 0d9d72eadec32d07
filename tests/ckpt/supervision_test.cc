// These tests cover what a job reports to those who run it, and how they stop it.
#include <csignal>
#include <filesystem>

#include "ckpt/native/format/file_names.h"
#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

class SupervisionTest : public ::testing::Test {
 protected:
  SupervisionTest() {
    state.Add(Whole("w", {100}), DType::kI64, memory.data());
    state.AddAlias("tied", "w");
    state.SetObject("blob", Value::Bytes("12345"));
  }

  static int64_t SizeOnDisk(const std::string& path) {
    int64_t bytes = 0;
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      bytes += static_cast<int64_t>(entry.file_size());
    }
    return bytes;
  }

  static std::vector<int64_t> Drain(StepWatcher& watcher) {
    std::vector<int64_t> steps;
    while (const std::optional<int64_t> step = watcher.Next(Timeout(0))) steps.push_back(*step);
    return steps;
  }

  TempDir directory;
  const std::string run = directory / "run";
  HookedFileSystem fs;
  const Context context{.file_system = &fs, .threads = 1, .on_note = [](const std::string&) {}};
  std::array<int64_t, 100> memory = {};
  StateDict state;
};

TEST_F(SupervisionTest, EveryKindOfSaveReportsTheJobsSizesOnAllRanks) {
  const auto job = [&](const Context& own, int) {
    RunManager manager(run, own);
    SaveReport announced;
    const std::array reports = {
        Save(state, manager.StepPath(0), own), manager.Save(1, state),
        manager.SaveAsync(2, state).Wait(),
        manager
            .SaveAsync(3, state,
                       {.background_copy = true,
                        .on_saved = [&](const SaveReport& report) { announced = report; },
                        .earlier_seconds = 1000})
            .Wait()};
    for (int64_t step = 0; step < std::ssize(reports); ++step) {
      EXPECT_EQ(reports[step].bytes, 805);
      EXPECT_EQ(reports[step].bytes_written, SizeOnDisk(manager.StepPath(step)));
      EXPECT_GT(reports[step].stall_seconds, step == 3 ? 1000 : 0);
      EXPECT_EQ(reports[step].stall_seconds == reports[step].seconds, step < 2);
      EXPECT_LE(reports[step].stall_seconds, reports[step].seconds);
    }
    EXPECT_EQ(announced.stall_seconds, reports[3].stall_seconds);
  };
  RunRanks(3, job, context);
}

TEST_F(SupervisionTest, AWatcherGetsEachSaveOnceAndNoneThatIsGone) {
  StepWatcher watcher(run, context);
  EXPECT_THAT(Drain(watcher), IsEmpty());
  RunManager manager(run, context, {.keep_last = 3});
  for (const int64_t step : {10, 20, 30, 40}) manager.Save(step, state);
  EXPECT_THAT(Drain(watcher), ElementsAre(20, 30, 40));
  StepWatcher late(run, context, 30);

  manager.Save(50, state);
  manager.Resume(state, {}, {.step = 30});
  manager.Save(35, state);
  manager.Save(40, state);
  EXPECT_THAT(Drain(watcher), ElementsAre(35, 40));
  EXPECT_THAT(Drain(late), ElementsAre(35, 40));
  manager.Save(40, state);
  EXPECT_THAT(Drain(watcher), ElementsAre(40));

  fs.reads = 0;
  EXPECT_THAT(Drain(watcher), IsEmpty());
  EXPECT_EQ(fs.reads, 0);
}

TEST_F(SupervisionTest, AWatcherWaitsForTheShardsOfAStepThatIsBeingCopied) {
  Save(state, directory / "whole", context);
  const std::string step = run + "/" + StepName(7);
  std::filesystem::create_directories(step);
  std::filesystem::copy(directory / "whole/manifest", step);
  StepWatcher watcher(run, context);
  EXPECT_THAT(Drain(watcher), IsEmpty());
  using Options = std::filesystem::copy_options;
  std::filesystem::copy(directory / "whole", step, Options::recursive | Options::skip_existing);
  EXPECT_EQ(watcher.Next(std::chrono::minutes(1)), 7);
}

TEST_F(SupervisionTest, ASignalStopsAllRanksAndIsThenGivenBack) {
  const auto job = [&](const Context& own, int rank) {
    RunManager manager(run, own);
    EXPECT_FALSE(manager.ShouldStop());
    own.group().OnAll([&] {
      if (rank == 1) raise(SIGUSR1);
    });
    EXPECT_TRUE(manager.ShouldStop());
    EXPECT_TRUE(manager.ShouldStop());
  };
  RunRanks(2, job, context);
  struct sigaction action = {};
  sigaction(SIGUSR1, nullptr, &action);
  EXPECT_EQ(action.sa_handler, SIG_DFL);
  EXPECT_FALSE(RunManager(run, context).ShouldStop());
}

}  // namespace
}  // namespace shardkeep::testing
