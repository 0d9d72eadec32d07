// A run that goes back to an earlier step, and what becomes of the later ones.
#include <filesystem>

#include "ckpt/native/format/file_names.h"
#include "ckpt/shardkeep.h"
#include "tests/support/matchers.h"
#include "tests/support/run_fixture.h"

namespace shardkeep::testing {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
namespace stdfs = std::filesystem;

using AbandonedStepsTest = RunFixture;

TEST_F(AbandonedStepsTest, JobThatOverwritesWithoutResumingAbandonsTheLaterSteps) {
  Train({100, 200});
  RunManager manager(run, base, {.keep_last = 1});
  manager.Save(10, ToyTraining(base, 10).state, {.overwrite = true});
  manager.Save(20, ToyTraining(base, 20).state);
  EXPECT_THAT(Steps(), ElementsAre(20, 100, 200));
  EXPECT_EQ(Resume()->step, 20);
  manager.Save(100, ToyTraining(base, 100).state);
  EXPECT_THAT(Steps(), ElementsAre(100, 200));
  EXPECT_THAT(Abandoned(), ElementsAre(200));
  EXPECT_THAT(notes, IsEmpty());
}

TEST_F(AbandonedStepsTest, SaveBelowTheStepThatTheJobHasReachedNeedsOverwriteAndAbandonsNothing) {
  Train({10, 30});
  ToyTraining training(base);
  RunManager manager(run, base);
  manager.Resume(training.state);
  EXPECT_TRUE(Says(ErrorOf([&] { manager.Save(20, training.state); }), ErrorKind::kAlreadyExists,
                   {run, "reached step 30", "by its number"}));
  manager.Save(20, training.state, {.overwrite = true});
  EXPECT_THAT(notes, ElementsAre(HasSubstr("a resume would take " + PathOf(30))));
  EXPECT_THAT(Abandoned(), IsEmpty());
}

TEST_F(AbandonedStepsTest, OnlyTheFirstSaveBeyondTheResumedStepAbandonsTheLaterOnes) {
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

TEST_F(AbandonedStepsTest, StepThatAnotherJobSavesAfterTheResumeIsNotAbandoned) {
  Train({10, 20, 30});
  ToyTraining training(base);
  RunManager manager(run, base);
  EXPECT_THAT(manager.Resume(training.state, {}, {.step = 10})->left_behind, ElementsAre(20, 30));
  GoOn({}, {30, 40});
  manager.Save(15, training.state);
  EXPECT_THAT(Abandoned(), ElementsAre(20));
  EXPECT_THAT(notes, Contains(HasSubstr("a resume would take " + PathOf(40))));
}

TEST_F(AbandonedStepsTest, RunGoesBackTwiceAndLaterJobsSaveOverTheAbandonedNumbers) {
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

TEST_F(AbandonedStepsTest, ManifestAbandonsWithoutMarkersAndHandsOverBeforeItGoes) {
  const std::vector<std::function<void()>> endings = {
      [&] { GoOn({}, {15}); }, [&] { GoOn({}, {17}, {.keep_last = 1}); },
      [&] { Train({17}, {.keep_last = 1}); },
      [&] {
        Save(ToyTraining(base, 17).state, PathOf(17), base);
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

TEST_F(AbandonedStepsTest, StepThatTakesNoMarkerStaysAbandonedAndIsNotWrittenThrough) {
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
  Save(ToyTraining(base, 14).state, PathOf(14), base);
  EXPECT_THAT(Prune(run, {.keep_last = 1}, base).at(0).reason, HasSubstr("only its manifest"));
  EXPECT_EQ(Resume()->step, 14);
  EXPECT_EQ(ErrorOf([&] { GoOn({}, {30}); }).kind(), ErrorKind::kAlreadyExists);
  EXPECT_EQ(NamesIn(dir / "elsewhere"), files);
}

TEST_F(AbandonedStepsTest, LinkKeepsAnAbandonedStepFromBeingReplacedButNotADamagedOne) {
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

TEST_F(AbandonedStepsTest, MarkerSurvivesACopyButIsVoidForAnotherSave) {
  Train({10, 20, 30});
  GoOn(10, {11, 12}, {.keep_last = 1});
  stdfs::copy(run, dir / "copy", stdfs::copy_options::recursive);
  run = dir / "copy";
  EXPECT_EQ(Resume()->step, 12);
  // A release that knows no markers leaves them when it overwrites or removes a step.
  const std::vector<std::string> markers = Markers();
  Save(ToyTraining(base, 20).state, PathOf(20), base, {.overwrite = true});
  stdfs::remove_all(PathOf(30));
  stdfs::create_directory(PathOf(30));
  for (const std::string& marker : markers) Spill(marker, "");
  EXPECT_THAT(Abandoned(), IsEmpty());
  EXPECT_EQ(Resume()->step, 20);
  GoOn({}, {40}, {.keep_last = 1});
  EXPECT_THAT(NamesIn(run), ElementsAre(StepName(40)));
}

TEST_F(AbandonedStepsTest, JobThatResumesAnAbandonedStepSavesOnlyIntoANewRun) {
  Train({10, 20});
  GoOn(10, {15});
  ToyTraining training(base);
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

TEST_F(AbandonedStepsTest, RunWithOnlyAbandonedStepsNeitherStartsAgainNorLosesThem) {
  Train({10, 20});
  GoOn(10, {15}, {.keep_last = 1});
  stdfs::remove_all(PathOf(15));
  EXPECT_TRUE(Says(ErrorOf([&] { Resume(); }), ErrorKind::kCorrupt, {run, "abandoned"}));
  Prune(run, {.keep_last = 1}, base, {.remove_abandoned = true});
  EXPECT_TRUE(Verify(PathOf(20)).ok());
}

TEST_F(AbandonedStepsTest, DamagedStepThatWasPassedOverStaysAbandonedWhenItIsMended) {
  Train({10, 30});
  stdfs::rename(PathOf(30) + "/manifest", dir / "manifest");
  GoOn({}, {20});
  stdfs::rename(dir / "manifest", PathOf(30) + "/manifest");
  EXPECT_EQ(Resume()->step, 20);
}

TEST_F(AbandonedStepsTest, PruneThatIsOvertakenByAJobThatGoesBackKeepsItsStep) {
  Train({10, 20, 30});
  bool has_overtaken = false;
  fs.hook = [&](std::string_view call, const std::string&) {
    if (!call.starts_with("sync") || std::exchange(has_overtaken, true)) return;
    ToyTraining training({});
    RunManager manager(run, {.on_note = base.on_note});
    manager.Resume(training.state, {}, {.step = 10});
    manager.Save(20, ToyTraining({}, 20).state);
  };
  Prune(run, {.keep_last = 1}, base);
  EXPECT_THAT(Steps(), ElementsAre(20, 30));
  EXPECT_EQ(Resume()->step, 20);
}

}  // namespace
}  // namespace shardkeep::testing
