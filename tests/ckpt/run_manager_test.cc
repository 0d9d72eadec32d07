#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <thread>

#include "ckpt/native/format/file_names.h"
#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/gate.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
namespace stdfs = std::filesystem;

// A rank's share of weights and moments, whose values encode the step and their own position.
class Training {
 public:
  static constexpr int64_t kElements = 12;

  explicit Training(const Context& context, int64_t step = -1)
      : mine_(ChunkRange(kElements, context.group().size(), context.group().rank())),
        memory_(2 * mine_.size()) {
    const Sharding shard = Narrow(Whole("w", {kElements}), 0, mine_.begin, mine_.end);
    state.Add(Fused(0, {Prefixed(shard, "model."), Prefixed(shard, "optimizer.")}), DType::kI64,
              memory_.data());
    GoTo(step);
  }

  void GoTo(int64_t step) {
    std::ranges::copy(ValuesAt(step), memory_.begin());
    state.SetObject("step", step);
  }

  bool IsAt(int64_t step) const {
    return memory_ == ValuesAt(step) && state.object("step") == step;
  }

  StateDict state;

 private:
  std::vector<int64_t> ValuesAt(int64_t step) const {
    std::vector<int64_t> values;
    for (const int64_t kind : {0, 1}) {
      for (int64_t i = mine_.begin; i < mine_.end; ++i)
        values.push_back(1000 * step + 100 * kind + i);
    }
    return values;
  }

  Range mine_;
  std::vector<int64_t> memory_;
};

class RunManagerTest : public ::testing::Test {
 protected:
  void Train(const std::vector<int64_t>& steps, const Retention& retention = {}) {
    const auto job = [&](const Context& context, int) {
      Training training(context);
      RunManager manager(run, context, retention);
      for (const int64_t step : steps) {
        training.GoTo(step);
        if (step % 20 == 0) {
          manager.Save(step, training.state);
        } else {
          manager.SaveAsync(step, training.state);
        }
      }
    };
    RunRanks(2, job, base);
  }

  // Resumes on three ranks, and expects their state to be that of the resumed step.
  std::optional<Resumed> Resume() {
    std::optional<Resumed> result;
    const auto job = [&](const Context& context, int rank) {
      Training training(context);
      const std::optional<Resumed> resumed = RunManager(run, context).Resume(training.state);
      EXPECT_TRUE(training.IsAt(resumed ? resumed->step : -1));
      if (rank == 0) result = resumed;
    };
    RunRanks(3, job, base);
    return result;
  }

  // Runs a job on two ranks that resumes `from`, or else the newest step, and then saves `steps`.
  void GoOn(std::optional<int64_t> from, const std::vector<int64_t>& steps,
            const Retention& retention = {}) {
    const auto job = [&](const Context& context, int) {
      Training training(context);
      RunManager manager(run, context, retention);
      const int64_t resumed = manager.Resume(training.state, {}, {.step = from}).value().step;
      EXPECT_TRUE(training.IsAt(from.value_or(resumed)));
      for (const int64_t step : steps) {
        training.GoTo(step);
        manager.SaveAsync(step, training.state);
      }
    };
    RunRanks(2, job, base);
  }

  std::vector<int64_t> Abandoned() {
    std::vector<int64_t> steps;
    for (const StepInfo& info : InspectRun(fs, run)) {
      if (info.state == StepState::kAbandoned) steps.push_back(info.step);
    }
    return steps;
  }

  std::vector<std::string> Markers() const {
    std::vector<std::string> paths;
    for (const auto& entry : stdfs::recursive_directory_iterator(run)) {
      if (ParseMarkerName(entry.path().filename().string())) paths.push_back(entry.path());
    }
    return paths;
  }

  std::string PathOf(int64_t step) const { return run + "/" + StepName(step); }
  std::vector<int64_t> Steps() { return ListSteps(fs, run); }

  // Damages the last weight of the second rank in `step`.
  void DamagePayload(int64_t step) {
    const std::string shard = ShardsIn(PathOf(step)).at(1);
    std::string wanted;
    AppendScalar(wanted, 1000 * step + Training::kElements - 2);
    AppendScalar(wanted, 1000 * step + Training::kElements - 1);
    FlipBit(shard, 8 * static_cast<int64_t>(Slurp(shard).find(wanted)));
  }

  // Leaves `step` as a job would that is killed when only rank 0 has written.
  void LeaveUnfinished(int64_t step) {
    Train({step});
    const std::vector<std::string> shards = ShardsIn(PathOf(step));
    const uint64_t save_id = ParseShardName(stdfs::path(shards.at(0)).filename().string()).value();
    stdfs::remove(shards.at(1));
    stdfs::remove(PathOf(step) + "/manifest");
    Spill(PathOf(step) + "/" + PendingName(save_id), "");
    notes.clear();
  }

  TempDir dir;
  std::string run = dir / "run";
  HookedFileSystem fs;
  std::vector<std::string> notes;
  Context base{.file_system = &fs,
               .on_note = [this](const std::string& note) { notes.push_back(note); }};
};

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
    const Training training(context);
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
  Training training(base);
  training.state.SetObject("new");
  EXPECT_TRUE(Says(ErrorOf([&] { RunManager(run, base).Resume(training.state); }),
                   ErrorKind::kNotFound, {PathOf(20), "'new'"}));
  EXPECT_THAT(notes, IsEmpty());
}

TEST_F(RunManagerTest, LenientResumeLeavesNothingOfADamagedStepInMemory) {
  Training training(base);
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
  Training training(base);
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

TEST_F(RunManagerTest, JobThatOverwritesWithoutResumingAbandonsTheLaterSteps) {
  Train({100, 200});
  RunManager manager(run, base, {.keep_last = 1});
  manager.Save(10, Training(base, 10).state, {.overwrite = true});
  manager.Save(20, Training(base, 20).state);
  EXPECT_THAT(Steps(), ElementsAre(20, 100, 200));
  EXPECT_EQ(Resume()->step, 20);
  manager.Save(100, Training(base, 100).state);
  EXPECT_THAT(Steps(), ElementsAre(100, 200));
  EXPECT_THAT(Abandoned(), ElementsAre(200));
  EXPECT_THAT(notes, IsEmpty());
}

TEST_F(RunManagerTest, SaveBelowTheStepThatTheJobHasReachedNeedsOverwriteAndAbandonsNothing) {
  Train({10, 30});
  Training training(base);
  RunManager manager(run, base);
  manager.Resume(training.state);
  EXPECT_TRUE(Says(ErrorOf([&] { manager.Save(20, training.state); }), ErrorKind::kAlreadyExists,
                   {run, "reached step 30", "by its number"}));
  manager.Save(20, training.state, {.overwrite = true});
  EXPECT_THAT(notes, ElementsAre(HasSubstr("a resume would take " + PathOf(30))));
  EXPECT_THAT(Abandoned(), IsEmpty());
}

TEST_F(RunManagerTest, OnlyTheFirstSaveBeyondTheResumedStepAbandonsTheLaterOnes) {
  Train({10, 20, 30, 40});
  GoOn(20, {});
  EXPECT_THAT(notes, ElementsAre(AllOf(HasSubstr(PathOf(20)), HasSubstr("2 later steps"))));
  GoOn(20, {20});
  EXPECT_EQ(Resume()->step, 40);
  GoOn(20, {20, 25});
  notes.clear();
  EXPECT_THAT(Abandoned(), ElementsAre(30, 40));
  EXPECT_THAT(Resume()->passed_over, IsEmpty());
  EXPECT_EQ(RunManager(run, base).Latest(), 25);
  EXPECT_EQ(OpenCheckpoint(run, base)->path(), PathOf(25));
  DamagePayload(40);
  stdfs::remove(PathOf(40) + "/manifest");
  EXPECT_TRUE(Verify(run, base).ok());
  EXPECT_THAT(notes, IsEmpty());
}

TEST_F(RunManagerTest, StepThatAnotherJobSavesAfterTheResumeIsNotAbandoned) {
  Train({10, 20, 30});
  Training training(base);
  RunManager manager(run, base);
  EXPECT_THAT(manager.Resume(training.state, {}, {.step = 10})->left_behind, ElementsAre(20, 30));
  GoOn({}, {30, 40});
  manager.Save(15, training.state);
  EXPECT_THAT(Abandoned(), ElementsAre(20));
  EXPECT_THAT(notes, Contains(HasSubstr("a resume would take " + PathOf(40))));
}

TEST_F(RunManagerTest, RunGoesBackTwiceAndLaterJobsSaveOverTheAbandonedNumbers) {
  Train({10, 20, 30, 40, 50});
  GoOn(30, {35});
  GoOn(10, {15});
  EXPECT_THAT(Abandoned(), ElementsAre(20, 30, 35, 40, 50));
  GoOn({}, {20, 30, 45}, {.keep_last = 2});
  EXPECT_THAT(Steps(), ElementsAre(30, 35, 40, 45, 50));
  EXPECT_THAT(Abandoned(), ElementsAre(35, 40, 50));
  EXPECT_EQ(Markers().size(), 3);
  Train({50});
  EXPECT_EQ(Resume()->step, 50);
  Prune(run, {}, base, {.remove_abandoned = true});
  EXPECT_THAT(NamesIn(run), ElementsAre(StepName(30), StepName(45), StepName(50)));
}

TEST_F(RunManagerTest, ManifestAbandonsWithoutMarkersAndHandsOverBeforeItGoes) {
  const std::vector<std::function<void()>> endings = {
      [&] { GoOn({}, {15}); }, [&] { GoOn({}, {17}, {.keep_last = 1}); },
      [&] { Train({17}, {.keep_last = 1}); },
      [&] {
        Save(Training(base, 17).state, PathOf(17), base);
        Prune(run, {.keep_last = 1}, base);
      }};
  for (const std::function<void()>& remove_manifest : endings) {
    stdfs::remove_all(run);
    Train({10, 20, 30});
    GoOn(10, {15});
    for (const std::string& marker : Markers()) stdfs::remove(marker);
    EXPECT_EQ(Resume()->step, 15);
    remove_manifest();
    EXPECT_EQ(Markers().size(), 2);
    stdfs::remove_all(PathOf(15));
    EXPECT_THAT(Abandoned(), ElementsAre(20, 30));
  }
}

TEST_F(RunManagerTest, StepThatTakesNoMarkerStaysAbandonedAndIsNotWrittenThrough) {
  Train({10, 20, 30});
  stdfs::rename(PathOf(30), dir / "elsewhere");
  stdfs::create_directory_symlink(dir / "elsewhere", PathOf(30));
  const std::vector<std::string> files = NamesIn(dir / "elsewhere");
  fs.hook = [&](std::string_view call, const std::string& path) {
    if (call == "create" && path.starts_with(PathOf(20))) {
      throw Error(ErrorKind::kPermissionDenied, "read-only.");
    }
  };
  GoOn(10, {11, 12}, {.keep_last = 1});
  GoOn({}, {13}, {.keep_last = 1});
  EXPECT_THAT(Steps(), ElementsAre(13, 20, 30));
  Save(Training(base, 14).state, PathOf(14), base);
  EXPECT_THAT(Prune(run, {.keep_last = 1}, base).at(0).reason, HasSubstr("only its manifest"));
  EXPECT_EQ(Resume()->step, 14);
  EXPECT_EQ(ErrorOf([&] { GoOn({}, {30}); }).kind(), ErrorKind::kAlreadyExists);
  EXPECT_EQ(NamesIn(dir / "elsewhere"), files);
}

TEST_F(RunManagerTest, LinkKeepsAnAbandonedStepFromBeingReplacedButNotADamagedOne) {
  Train({10, 20, 30});
  stdfs::create_directory_symlink(StepName(20), run + "/best");
  stdfs::create_directory_symlink(StepName(30), run + "/latest");
  DamagePayload(30);
  GoOn({}, {25, 30});
  EXPECT_EQ(Resume()->step, 30);
  for (const std::vector<int64_t>& steps : {std::vector<int64_t>{20}, {15, 20}}) {
    EXPECT_TRUE(
        Says(ErrorOf([&] { GoOn(10, steps); }), ErrorKind::kAlreadyExists, {run + "/best"}));
  }
  EXPECT_THAT(Abandoned(), ElementsAre(20, 25, 30));
}

TEST_F(RunManagerTest, ExitWaitsForTheSaveInFlightAndReportsItsFailure) {
  const auto save_and_exit = [&](int64_t step) {
    fs.hook = [step](std::string_view call, const std::string&) {
      if (call != "mkdir") return;
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      if (step == 20) throw Error(ErrorKind::kNoSpace, "the disk is full.");
    };
    const Training training(base, step);
    RunManager manager(run, base);
    manager.SaveAsync(step, training.state);
    std::exit(0);  // NOLINT(concurrency-mt-unsafe): that is what is tested.
  };
  EXPECT_EXIT(save_and_exit(10), ::testing::ExitedWithCode(0), "");
  EXPECT_EXIT(save_and_exit(20), ::testing::ExitedWithCode(1), "disk is full");
  EXPECT_EQ(Resume()->step, 10);
}

TEST_F(RunManagerTest, MarkerSurvivesACopyButIsVoidForAnotherSave) {
  Train({10, 20, 30});
  GoOn(10, {11, 12}, {.keep_last = 1});
  stdfs::copy(run, dir / "copy", stdfs::copy_options::recursive);
  run = dir / "copy";
  EXPECT_EQ(Resume()->step, 12);
  // A release that knows no markers leaves them when it overwrites or removes a step.
  const std::vector<std::string> markers = Markers();
  Save(Training(base, 20).state, PathOf(20), base, {.overwrite = true});
  stdfs::remove_all(PathOf(30));
  stdfs::create_directory(PathOf(30));
  for (const std::string& marker : markers) Spill(marker, "");
  EXPECT_THAT(Abandoned(), IsEmpty());
  EXPECT_EQ(Resume()->step, 20);
  GoOn({}, {40}, {.keep_last = 1});
  EXPECT_THAT(NamesIn(run), ElementsAre(StepName(40)));
}

TEST_F(RunManagerTest, JobThatResumesAnAbandonedStepSavesOnlyIntoANewRun) {
  Train({10, 20});
  GoOn(10, {15});
  Training training(base);
  RunManager manager(run, base);
  EXPECT_TRUE(manager.Resume(training.state, {}, {.step = 20})->is_abandoned);
  EXPECT_TRUE(training.IsAt(20));
  EXPECT_TRUE(Says(ErrorOf([&] { manager.Save(21, training.state, {.overwrite = true}); }),
                   ErrorKind::kInvalidArgument, {run, "new run"}));
  RunManager(dir / "new", base).Save(21, training.state);
  manager.Resume(training.state);
  manager.Save(16, training.state);
  EXPECT_THAT(Steps(), ElementsAre(10, 15, 16, 20));
}

TEST_F(RunManagerTest, RunWithOnlyAbandonedStepsNeitherStartsAgainNorLosesThem) {
  Train({10, 20});
  GoOn(10, {15}, {.keep_last = 1});
  stdfs::remove_all(PathOf(15));
  EXPECT_TRUE(Says(ErrorOf([&] { Resume(); }), ErrorKind::kCorrupt, {run, "abandoned"}));
  Prune(run, {.keep_last = 1}, base, {.remove_abandoned = true});
  EXPECT_TRUE(Verify(PathOf(20)).ok());
}

TEST_F(RunManagerTest, ChosenStepLoadsOrNoOtherDoes) {
  Train({10, 20, 30});
  DamagePayload(20);
  LeaveUnfinished(40);
  EXPECT_TRUE(Says(ErrorOf([&] { GoOn(20, {}); }), ErrorKind::kCorrupt, {PathOf(20)}));
  EXPECT_TRUE(Says(ErrorOf([&] { GoOn(25, {}); }), ErrorKind::kNotFound, {"no such step"}));
  EXPECT_TRUE(Says(ErrorOf([&] { GoOn(40, {}); }), ErrorKind::kNotFound, {"not finished"}));
  const auto job = [&](const Context& context, int rank) {
    Training training(context);
    RunManager(run, context).Resume(training.state, {}, {.step = 10 + 20 * rank});
  };
  EXPECT_TRUE(Says(RanksError(2, job, base), ErrorKind::kInvalidArgument, {"different steps"}));
}

TEST_F(RunManagerTest, DamagedStepThatWasPassedOverStaysAbandonedWhenItIsMended) {
  Train({10, 30});
  stdfs::rename(PathOf(30) + "/manifest", dir / "manifest");
  GoOn({}, {20});
  stdfs::rename(dir / "manifest", PathOf(30) + "/manifest");
  EXPECT_EQ(Resume()->step, 20);
}

TEST_F(RunManagerTest, PruneThatIsOvertakenByAJobThatGoesBackKeepsItsStep) {
  Train({10, 20, 30});
  bool has_overtaken = false;
  fs.hook = [&](std::string_view call, const std::string&) {
    if (!call.starts_with("sync") || std::exchange(has_overtaken, true)) return;
    Training training({});
    RunManager manager(run, {.on_note = base.on_note});
    manager.Resume(training.state, {}, {.step = 10});
    manager.Save(20, Training({}, 20).state);
  };
  Prune(run, {.keep_last = 1}, base);
  EXPECT_THAT(Steps(), ElementsAre(20, 30));
  EXPECT_EQ(Resume()->step, 20);
}

TEST_F(RunManagerTest, ResumeDoesNotStartFromNothingBesideOtherCheckpoints) {
  Save({}, run + "/before", base);
  EXPECT_TRUE(Says(ErrorOf([&] { Resume(); }), ErrorKind::kInvalidArgument, {run, "'before'"}));
  Training training(base);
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
    RunManager(run, {}, {.keep_last = 1}).Save(30, Training({}, 30).state);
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
  Training training(base, 10);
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
    RunManager(run, {}, {.keep_last = 1}).Save(20, Training({}, 20).state);
  };
  base.threads = 1;
  Training training(base);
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
