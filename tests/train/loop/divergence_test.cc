// These tests cover which steps a run saves and keeps when its gradients stop being finite.
#include "train/loop/divergence.h"

#include <limits>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "ckpt/run_directory.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/loop/tiny_run.h"

namespace shardkeep::train {
namespace {

using ::testing::ElementsAre;
using Changes = TinyRun::Changes;

// Makes a gradient of one rank infinite in the steps `bad`, and leaves the loss finite.
class PoisonSeries final : public Callback {
 public:
  PoisonSeries(const Session& session, Range bad) : session_(session), bad_(bad) {}

  void OnStepStart(int64_t step) override { is_bad_ = step >= bad_.begin && step < bad_.end; }
  void OnMicroBatchStart(const Unit& unit) override {
    if (!is_bad_ || unit != Unit{0, 0, true}) return;
    session_.device().Upload(&kValue,
                             session_.strategy().buckets().buckets().back().grads.Columns(0, 1));
  }

 private:
  static constexpr float kValue = std::numeric_limits<float>::infinity();

  const Session& session_;
  Range bad_;
  bool is_bad_ = false;
};

class DivergenceTest : public ::testing::Test {
 protected:
  // Trains on two pipeline stages, of which only the second has infinite gradients in the steps
  // `bad`.
  void Train(Range bad, const Changes& changes) {
    run.With(2, "run", changes + Changes{"parallel.layout=pp=2", "train.global_batch=2"},
             [&](Trainer& trainer, const Context& context) {
               PoisonSeries poison(trainer.session(), bad);
               if (context.group().rank() == 1) trainer.AddCallback(poison);
               trainer.Fit();
             });
  }

  std::vector<std::string> Steps() const {
    std::vector<std::string> steps;
    for (const StepInfo& info : InspectRun(LocalFileSystem(), run.Path("run"))) {
      steps.push_back(fmt::format("{} {}", info.step, StepStateName(info.state)));
    }
    return steps;
  }

  TinyRun run{TinyLlama(2, 2, 2)};
};

TEST_F(DivergenceTest, StepThatNoUpdateFollowsIsAbandonedAndDisplacesNoGoodOne) {
  const Changes job = {"train.steps=30", "checkpoint.every=2", "checkpoint.keep=1"};
  EXPECT_TRUE(testing::Says(testing::ErrorOf([&] { Train({7, 99}, job); }),
                            ErrorKind::kInvalidArgument,
                            {"diverged", "steps 7 to 16", run.Path("run/step-00000004")}));
  EXPECT_THAT(Steps(), ElementsAre("4 complete", "6 abandoned"));
  Train({}, job + Changes{"train.stop_after=7"});
  EXPECT_THAT(Steps(), ElementsAre("7 complete"));
}

TEST_F(DivergenceTest, ShorterSeriesOfSkippedStepsOnlyDelaysASave) {
  Train({3, 2 + DivergenceWatch::kBadStepsThatDiverge}, {"train.steps=13", "checkpoint.every=5"});
  EXPECT_THAT(Steps(), ElementsAre("12 complete", "13 complete"));
}

TEST_F(DivergenceTest, JobThatMakesNoUpdateFailsAndSavesNothing) {
  Train({}, {"train.steps=2"});
  EXPECT_TRUE(testing::Says(
      testing::ErrorOf([&] { Train({0, 99}, {"train.steps=5", "checkpoint.every=1"}); }),
      ErrorKind::kInvalidArgument, {"steps 3 to 5", "checkpoint.resume_step"}));
  EXPECT_THAT(Steps(), ElementsAre("2 complete"));
}

}  // namespace
}  // namespace shardkeep::train
