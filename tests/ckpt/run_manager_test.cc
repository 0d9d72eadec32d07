#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <thread>

#include "ckpt/native/format/file_names.h"
#include "ckpt/shardkeep.h"
#include "tests/support/gate.h"
#include "tests/support/matchers.h"
#include "tests/support/run_fixture.h"

namespace shardkeep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
namespace stdfs = std::filesystem;

using RunManagerTest = RunFixture;

TEST_F(RunManagerTest, KeepsTheLastAndEveryKthAndResumesOnOtherRanks) {
  Train({0, 10, 20, 30, 40, 50, 60, 70, 80}, {.keep_last = 2, .keep_every = 30});
  EXPECT_THAT(Steps(), ElementsAre(0, 30, 60, 70, 80));
  EXPECT_EQ(RunManager(run, base).Latest(), 80);
  EXPECT_EQ(Resume()->step, 80);
  EXPECT_THAT(notes, IsEmpty());
}

TEST_F(RunManagerTest, StartingFromNothingIsSaid) {
  EXPECT_EQ(RunManager(run, base).Latest(), std::nullopt);
  EXPECT_FALSE(Resume());
  EXPECT_THAT(notes, ElementsAre(AllOf(HasSubstr(run), HasSubstr("from the beginning"))));
  LeaveUnfinished(10);
  EXPECT_FALSE(Resume());
  EXPECT_THAT(notes, ElementsAre(HasSubstr(PathOf(10)), HasSubstr("from the beginning")));
  Train({10});
  EXPECT_EQ(Resume()->step, 10);
  EXPECT_EQ(NamesIn(PathOf(10)).size(), 3);
}

TEST_F(RunManagerTest, RankThatWritesAfterATimeOutDoesNotBlockAFreshStart) {
  Gate gate;
  HookedFileSystem slow;
  slow.hook = [&](std::string_view call, const std::string&) {
    if (call == "mkdir") gate.Pass();
  };
  const auto job = [&](Context context, int rank) {
    if (rank == 1) context.file_system = &slow;
    const ToyTraining training(context);
    context.timeout = std::chrono::seconds(1);
    EXPECT_EQ(ErrorOf([&] { Save(training.state, PathOf(10), context); }).kind(),
              ErrorKind::kTimeout);
    gate.Open();
  };
  RunRanks(2, job, base);
  EXPECT_EQ(ShardsIn(PathOf(10)).size(), 1);
  EXPECT_FALSE(Resume());
  Train({10});
  EXPECT_EQ(NamesIn(PathOf(10)).size(), 3);
}

TEST_F(RunManagerTest, StepThatOnlyOneRankWroteIsNotTheLatest) {
  Train({10});
  LeaveUnfinished(20);
  const std::optional<Resumed> resumed = Resume();
  EXPECT_EQ(resumed->step, 10);
  EXPECT_THAT(resumed->passed_over, ElementsAre(20));
  EXPECT_THAT(notes, ElementsAre(HasSubstr("passed over " + PathOf(20)), HasSubstr(PathOf(10))));
}

TEST_F(RunManagerTest, ResumePassesLoudlyOverEveryKindOfDamage) {
  Train({10, 20, 30, 40, 50, 60});
  DamagePayload(60);
  FlipBit(PathOf(50) + "/manifest", 999);
  stdfs::resize_file(ShardsIn(PathOf(40)).at(0), 100);
  stdfs::copy_file(ShardsIn(PathOf(10)).at(1), ShardsIn(PathOf(30)).at(1),
                   stdfs::copy_options::overwrite_existing);
  stdfs::remove(PathOf(20) + "/manifest");
  const std::optional<Resumed> resumed = Resume();
  EXPECT_EQ(resumed->step, 10);
  EXPECT_THAT(resumed->passed_over, ElementsAre(60, 50, 40, 30, 20));
  EXPECT_THAT(notes,
              ElementsAre(AllOf(HasSubstr(PathOf(60)), HasSubstr("'model.w'")),
                          HasSubstr(PathOf(50)), HasSubstr(PathOf(40)), HasSubstr(PathOf(30)),
                          HasSubstr(PathOf(20)), HasSubstr("resumed from " + PathOf(10))));
}

TEST_F(RunManagerTest, RunWhoseStepsAreAllDamagedDoesNotStartAgain) {
  Train({10});
  DamagePayload(10);
  EXPECT_TRUE(Says(ErrorOf([&] { Resume(); }), ErrorKind::kCorrupt, {run, "no step"}));
  stdfs::remove(PathOf(10) + "/manifest");
  EXPECT_TRUE(Says(ErrorOf([&] { Resume(); }), ErrorKind::kCorrupt, {run, "no step"}));
}

TEST_F(RunManagerTest, FailuresThatAreNoDamageDoNotSendTheRunBack) {
  Train({10, 20});
  for (const std::string_view failing : {"stat", "open", "read"}) {
    fs.hook = [&](std::string_view call, const std::string& path) {
      if (call.starts_with(failing) && path.starts_with(PathOf(20) + "/shard")) {
        throw Error(ErrorKind::kIo, "the server is away.");
      }
    };
    EXPECT_TRUE(Says(ErrorOf([&] { Resume(); }), ErrorKind::kIo, {"the server is away."}));
  }
  fs.hook = {};
  ToyTraining training(base);
  training.state.SetObject("new");
  EXPECT_TRUE(Says(ErrorOf([&] { RunManager(run, base).Resume(training.state); }),
                   ErrorKind::kNotFound, {PathOf(20), "'new'"}));
  EXPECT_THAT(notes, IsEmpty());
}

TEST_F(RunManagerTest, LenientResumeLeavesNothingOfADamagedStepInMemory) {
  ToyTraining training(base);
  Save({}, PathOf(10), base);
  Train({20});
  DamagePayload(20);
  EXPECT_TRUE(
      Says(ErrorOf([&] { RunManager(run, base).Resume(training.state, {.strict = false}); }),
           ErrorKind::kNotFound, {PathOf(10), "'model.w'", "written in part"}));
}

TEST_F(RunManagerTest, DamagedStepsNeitherDisplaceGoodOnesNorBlockTheirNumbers) {
  Train({10, 20, 30});
  DamagePayload(20);
  DamagePayload(30);
  ToyTraining training(base);
  RunManager manager(run, base, {.keep_last = 2});
  ASSERT_EQ(manager.Resume(training.state)->step, 10);
  notes.clear();
  const auto save = [&](int64_t step) {
    training.GoTo(step);
    manager.Save(step, training.state);
    return Steps();
  };
  EXPECT_THAT(save(25), ElementsAre(10, 20, 25, 30));
  EXPECT_THAT(Abandoned(), ElementsAre(20, 30));
  EXPECT_THAT(save(30), ElementsAre(20, 25, 30));
  EXPECT_THAT(save(30), ElementsAre(20, 25, 30));
  EXPECT_THAT(Abandoned(), ElementsAre(20));
  EXPECT_EQ(Resume()->step, 30);
  EXPECT_THAT(notes, IsEmpty());
}

TEST_F(RunManagerTest, JobThatDidNotResumeIsRefused) {
  Train({100, 200});
  for (const int64_t step : {10, 100, 140, 200}) {
    EXPECT_TRUE(Says(ErrorOf([&] { Train({step}, {.keep_last = 1}); }), ErrorKind::kAlreadyExists,
                     {run, "200"}));
  }
  EXPECT_THAT(Steps(), ElementsAre(100, 200));
}

TEST_F(RunManagerTest, ExitWaitsForTheSaveInFlightAndReportsItsFailure) {
  const auto save_and_exit = [&](int64_t step) {
    fs.hook = [step](std::string_view call, const std::string&) {
      if (call != "mkdir") return;
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      if (step == 20) throw Error(ErrorKind::kNoSpace, "the disk is full.");
    };
    const ToyTraining training(base, step);
    RunManager manager(run, base);
    manager.SaveAsync(step, training.state);
    std::exit(0);  // NOLINT(concurrency-mt-unsafe): that is what is tested.
  };
  EXPECT_EXIT(save_and_exit(10), ::testing::ExitedWithCode(0), "");
  EXPECT_EXIT(save_and_exit(20), ::testing::ExitedWithCode(1), "disk is full");
  EXPECT_EQ(Resume()->step, 10);
}

TEST_F(RunManagerTest, ChosenStepLoadsOrNoOtherDoes) {
  Train({10, 20, 30});
  DamagePayload(20);
  LeaveUnfinished(40);
  EXPECT_TRUE(Says(ErrorOf([&] { GoOn(20, {}); }), ErrorKind::kCorrupt, {PathOf(20)}));
  EXPECT_TRUE(Says(ErrorOf([&] { GoOn(25, {}); }), ErrorKind::kNotFound, {"no such step"}));
  EXPECT_TRUE(Says(ErrorOf([&] { GoOn(40, {}); }), ErrorKind::kNotFound, {"not finished"}));
  const auto job = [&](const Context& context, int rank) {
    ToyTraining training(context);
    RunManager(run, context).Resume(training.state, {}, {.step = 10 + 20 * rank});
  };
  EXPECT_TRUE(Says(RanksError(2, job, base), ErrorKind::kInvalidArgument, {"different steps"}));
}

TEST_F(RunManagerTest, ResumeDoesNotStartFromNothingBesideOtherCheckpoints) {
  Save({}, run + "/before", base);
  EXPECT_TRUE(Says(ErrorOf([&] { Resume(); }), ErrorKind::kInvalidArgument, {run, "'before'"}));
  ToyTraining training(base);
  EXPECT_FALSE(RunManager(run, base).Resume(training.state, {}, {.inputs = {run + "/before/"}}));
}

TEST_F(RunManagerTest, NoSaveGoesThroughALinkToAStepOrToAUrl) {
  Train({10});
  stdfs::create_directory_symlink(StepName(10), run + "/best");
  EXPECT_TRUE(Says(ErrorOf([&] { Save({}, run + "/best/", base, {.overwrite = true}); }),
                   ErrorKind::kAlreadyExists, {"link to the numbered step"}));
  EXPECT_EQ(Resume()->step, 10);
  for (const std::string& url : {dir / "gs:/bucket", dir / "ceph://pool/run"}) {
    EXPECT_TRUE(Says(ErrorOf([&] { Save({}, url); }), ErrorKind::kInvalidArgument, {"a URL"}));
    EXPECT_TRUE(
        Says(ErrorOf([&] { RunManager(url).Wait(); }), ErrorKind::kInvalidArgument, {"a URL"}));
    EXPECT_TRUE(
        Says(ErrorOf([&] { OpenCheckpoint(url); }), ErrorKind::kInvalidArgument, {"a URL"}));
  }
}

TEST_F(RunManagerTest, PruneSparesAnUnfinishedStepThatCommitsMeanwhile) {
  Train({10, 20});
  const std::string shard = stdfs::path(ShardsIn(PathOf(10)).at(0)).filename().string();
  const std::string pending = PathOf(10) + "/" + PendingName(ParseShardName(shard).value());
  stdfs::rename(PathOf(10) + "/manifest", pending);
  // A prune syncs once it has decided, and before it removes.
  fs.hook = [&](std::string_view call, const std::string&) {
    if (call.starts_with("sync") && stdfs::exists(pending)) {
      stdfs::rename(pending, PathOf(10) + "/manifest");
    }
  };
  Prune(run, {.keep_last = 2}, base);
  EXPECT_TRUE(Verify(PathOf(10)).ok());
}

TEST_F(RunManagerTest, PruneThatIsOvertakenByTheJobDecidesAgain) {
  Train({10, 20});
  bool has_overtaken = false;
  // The hooked calls sync nothing, so this one fails as the real one would.
  fs.hook = [&](std::string_view call, const std::string& path) {
    if (!call.starts_with("sync") || std::exchange(has_overtaken, true)) return;
    RunManager(run, {}, {.keep_last = 1}).Save(30, ToyTraining({}, 30).state);
    LocalFileSystem().SyncDirectory(path);
  };
  EXPECT_EQ(Prune(run, {.keep_last = 1}, base).at(0).step, 30);
  EXPECT_THAT(Steps(), ElementsAre(30));
}

TEST_F(RunManagerTest, HeldSaveKeepsItsStepWhileTrainingGoesOn) {
  Gate gate;
  fs.hook = [&](std::string_view call, const std::string&) {
    if (call == "mkdir") gate.Pass();
  };
  ToyTraining training(base, 10);
  RunManager manager(run, base);
  manager.SaveAsync(10, training.state);
  training.GoTo(13);
  EXPECT_EQ(manager.Latest(), std::nullopt);
  gate.Open();
  manager.Wait();
  const std::vector<StepInfo> listed = InspectRun(fs, run);
  ASSERT_EQ(listed.size(), 1);
  EXPECT_EQ(listed[0].path, run + "/step-00000010");
  EXPECT_EQ(listed[0].stored_step, 10);
  EXPECT_EQ(Resume()->step, 10);
}

TEST_F(RunManagerTest, RenamedStepIsRefusedAndDisplacesNoOther) {
  Train({10, 20});
  stdfs::rename(PathOf(10), PathOf(30));
  Prune(run, {.keep_last = 1}, base);
  EXPECT_THAT(Steps(), ElementsAre(20, 30));
  EXPECT_TRUE(Says(ErrorOf([&] { Resume(); }), ErrorKind::kInvalidArgument,
                   {PathOf(30), "saved as step 10"}));
}

TEST_F(RunManagerTest, RetentionNeverTakesTheLastGoodCheckpoint) {
  std::mutex mutex;
  std::string_view full_at;
  bool has_committed = false;
  fs.hook = [&](std::string_view call, const std::string& path) {
    const std::lock_guard lock(mutex);
    const std::vector<StepInfo> steps =
        stdfs::exists(run) ? InspectRun(LocalFileSystem(), run) : std::vector<StepInfo>();
    const bool has_one = std::ranges::count(steps, StepState::kComplete, &StepInfo::state) > 0;
    EXPECT_TRUE(has_one || !has_committed) << call << " " << path;
    has_committed = has_committed || has_one;
    if (call == full_at) throw Error(ErrorKind::kNoSpace, "the disk is full.");
  };
  Train({10, 20}, {.keep_last = 1});
  for (const std::string_view call : {"write", "sync", "close"}) {
    full_at = call;
    EXPECT_TRUE(
        Says(ErrorOf([&] { Train({30}, {.keep_last = 1}); }), ErrorKind::kNoSpace, {"full"}));
    Prune(run, {.keep_last = 1}, base);
    EXPECT_THAT(Steps(), ElementsAre(20));
    EXPECT_TRUE(Verify(run).ok());
  }
  EXPECT_TRUE(has_committed);
  EXPECT_EQ(Resume()->step, 20);
}

TEST_F(RunManagerTest, CopiedRunIsJudgedByItsContents) {
  Train({10, 20, 30, 40, 50});
  stdfs::copy(run, dir / "copy", stdfs::copy_options::recursive);
  run = dir / "copy";
  // The oldest step has the newest files.
  for (const auto& entry : stdfs::recursive_directory_iterator(run)) {
    const std::string path = entry.path().string();
    const int step = std::stoi(path.substr(path.find("step-") + 5));
    stdfs::last_write_time(entry, stdfs::file_time_type::clock::now() - std::chrono::days(step));
  }
  EXPECT_EQ(std::ranges::count(InspectRun(fs, run), StepState::kComplete, &StepInfo::state), 5);
  Prune(run, {.keep_last = 3}, base);
  EXPECT_THAT(Steps(), ElementsAre(30, 40, 50));
  EXPECT_EQ(Resume()->step, 50);
}

TEST_F(RunManagerTest, FailedPruneIsANoteAndTheNextSaveTriesAgain) {
  Train({10});
  fs.hook = [&](std::string_view call, const std::string& path) {
    if (call == "remove" && path.starts_with(PathOf(10))) throw Error(ErrorKind::kIo, "busy.");
  };
  Train({30}, {.keep_last = 1});
  EXPECT_THAT(notes, ElementsAre(AllOf(HasSubstr("step 30 is saved"), HasSubstr("busy."))));
  fs.hook = {};
  Train({40}, {.keep_last = 1});
  EXPECT_THAT(Steps(), ElementsAre(40));
}

TEST_F(RunManagerTest, ResumeThatIsOvertakenByAnotherJobTakesItsStep) {
  Train({10});
  bool has_overtaken = false;
  fs.hook = [&](std::string_view call, const std::string& path) {
    if (call != "open" || !path.ends_with(".h5") || std::exchange(has_overtaken, true)) return;
    RunManager(run, {}, {.keep_last = 1}).Save(20, ToyTraining({}, 20).state);
  };
  base.threads = 1;
  ToyTraining training(base);
  EXPECT_EQ(RunManager(run, base).Resume(training.state)->step, 20);
  EXPECT_TRUE(training.IsAt(20));
  EXPECT_THAT(notes, IsEmpty());
}

TEST_F(RunManagerTest, WrongArgumentsAreRefused) {
  Train({10});
  const auto refuses = [](const std::function<void()>& call, std::string_view saying) {
    return Says(ErrorOf(call), ErrorKind::kInvalidArgument, {saying});
  };
  EXPECT_TRUE(refuses([&] { RunManager(PathOf(10)).Wait(); }, "one checkpoint, not a run"));
  EXPECT_TRUE(refuses([&] { RunManager(PathOf(10) + "/manifest").Wait(); }, "a file, not a run"));
  EXPECT_TRUE(refuses([&] { RunManager("").Wait(); }, "empty"));
  EXPECT_TRUE(refuses([&] { RunManager(run, {}, {.keep_last = -1}).Wait(); }, "negative"));
  EXPECT_TRUE(refuses([&] { RunManager(run, {}, {.keep_every = 5}).Wait(); }, "Set keep_last"));
  EXPECT_TRUE(refuses([&] { RunManager(run).Save(-1, {}); }, "count from 0"));
  const auto job = [&](const Context& context, int rank) {
    RunManager(run, context).SaveAsync(20 + rank, {}).Wait();
  };
  EXPECT_TRUE(Says(RanksError(2, job, base), ErrorKind::kInvalidArgument, {"different paths"}));
}

}  // namespace
}  // namespace shardkeep::testing
