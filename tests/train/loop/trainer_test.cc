// These tests check on whole runs that neither the layout nor a resume changes what is learnt.
#include <algorithm>
#include <cmath>
#include <filesystem>
#include <limits>
#include <map>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "ckpt/diff.h"
#include "ckpt/open.h"
#include "ckpt/save.h"
#include "convert/convert.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/loop/tiny_run.h"
#include "train/model/families.h"
#include "train/state/starting_point.h"

namespace shardkeep::train {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Changes = TinyRun::Changes;

constexpr double kCurveTolerance = 1e-4;

// Tries every layout of up to 8 ranks that the trainer does not refuse, and returns their number.
int ExpectAllLayoutsOnOneCurve(const std::string& model) {
  const TinyRun run(model);
  std::unique_ptr<Architecture> architecture =
      ReadArchitecture(model, "config.json", nullptr, {}, {});
  std::map<int, std::vector<StepMetrics>> curves;
  int count = 0;
  const auto expect_on_curve = [&](int tp, int pp, int vpp, int dp, bool sequence_parallel) {
    const std::string layout = fmt::format("tp={},pp={},vpp={},dp={}", tp, pp, vpp, dp);
    SCOPED_TRACE(layout + (sequence_parallel ? ", sequence-parallel" : ""));
    const int batch = dp * (6 / dp + 1);
    const Changes same = {fmt::format("train.global_batch={}", batch)};
    if (!curves.contains(batch)) curves[batch] = run.Train(1, fmt::format("alone{}", batch), same);
    ExpectOnCurve(
        run.Train(tp * pp * dp, std::to_string(++count),
                  same + Changes{"parallel.layout=" + layout,
                                 fmt::format("parallel.sequence_parallel={}", sequence_parallel)}),
        curves[batch], kCurveTolerance);
  };
  for (int tp = 1; tp <= 8; ++tp) {
    if (!architecture->NotDividedByRanks(tp).empty()) continue;
    for (int pp = 1; tp * pp <= 8; ++pp) {
      for (int vpp = 1; vpp <= (pp == 1 ? 1 : 4); ++vpp) {
        if (!architecture->NotDividedByParts(pp * vpp).empty()) continue;
        for (int dp = 1; tp * pp * dp <= 8; ++dp) {
          expect_on_curve(tp, pp, vpp, dp, false);
          if (tp > 1) expect_on_curve(tp, pp, vpp, dp, true);
        }
      }
    }
  }
  return count;
}

TEST(LargeLayoutTest, EveryLayoutOfGpt2FollowsOneCurve) {
  EXPECT_EQ(ExpectAllLayoutsOnOneCurve(TinyGpt2(8, 8)), 61);
}

TEST(LargeLayoutTest, EveryLayoutOfLlamaFollowsOneCurve) {
  EXPECT_EQ(ExpectAllLayoutsOnOneCurve(TinyLlama(12, 2, 6)), 51);
}

TEST(TrainerTest, WaysOfWorkingFollowOneCurve) {
  const std::vector<std::pair<int, Changes>> jobs = {
      {1, {"train.micro_batch=4"}},
      {4, {"parallel.layout=tp=4", "parallel.sequence_parallel=true", "model.recompute=true"}},
      {8, {"parallel.layout=tp=2,pp=2,vpp=2", "train.micro_batch=2"}},
      {4, {"optimizer.distributed_size=2"}},
      {2, {"optimizer.distributed_size=1", "optimizer.overlap=false", "optimizer.bucket_size=1MB"}},
  };
  for (const std::string& model : {TinyGpt2(4, 4, false), TinyLlama(4, 2, 4, true)}) {
    const TinyRun run(model);
    const std::vector<StepMetrics> curve = run.Train(1, "alone");
    EXPECT_GT(curve[0].grad_norm, 0.5) << "the clipping should take effect";
    EXPECT_TRUE(curve.back().validation_loss);
    for (size_t i = 0; i < jobs.size(); ++i) {
      SCOPED_TRACE(jobs[i].second[0]);
      ExpectOnCurve(run.Train(jobs[i].first, std::to_string(i), jobs[i].second), curve,
                    kCurveTolerance);
    }
  }
}

void ExpectOneCurve(const std::string& model, const std::vector<std::string>& layouts,
                    const Changes& same = {}) {
  const TinyRun run(model);
  const std::vector<StepMetrics> curve = run.Train(1, "alone", same);
  for (int i = 0; const std::string& text : layouts) {
    SCOPED_TRACE(text);
    const Layout layout = ParseLayout(text);
    const bool varies = ++i % 2 == 0;
    const Changes job = {"parallel.layout=" + text,
                         fmt::format("parallel.sequence_parallel={}", varies),
                         fmt::format("model.recompute={}", varies),
                         fmt::format("train.micro_batch={}", varies ? 2 : 1)};
    const auto ranks = static_cast<int>(layout.tp * layout.cp * layout.pp * layout.dp);
    ExpectOnCurve(run.Train(ranks, std::to_string(i), same + job), curve, kCurveTolerance);
  }
}

TEST(LargeLayoutTest, T5FollowsOneCurveWhereverItsStagesAreCut) {
  ExpectOneCurve(TinyT5(4, 4, 4),
                 {"pp=2", "tp=2,pp=2", "pp=3", "pp=4,dp=2", "pp=8", "tp=2,pp=2,vpp=2", "pp=3,vpp=2",
                  "tp=4,cp=2", "pp=2,vpp=4,cp=3"});
  ExpectOneCurve(TinyT5(2, 3, 2, true), {"pp=5", "tp=2,pp=4", "tp=2,dp=2", "pp=2,vpp=2,cp=2"});
}

TEST(LargeLayoutTest, ContextParallelismJoinsEveryOtherKind) {
  for (const std::string& model : {TinyGpt2(4, 4), TinyLlama(4, 2, 4), TinyEsm(4, 4)}) {
    // No number of slices divides this length.
    ExpectOneCurve(
        model, {"cp=3", "tp=2,cp=2,pp=2", "cp=2,dp=4", "tp=4,cp=2", "cp=8", "cp=2,pp=2,vpp=2,dp=2"},
        {"data.seq_len=23"});
  }
}

TEST(TrainerTest, EncoderAndDecoderOrPacksFollowOneCurve) {
  ExpectOneCurve(TinyT5(2, 2, 2), {"pp=4", "tp=2,cp=2"});
  ExpectOneCurve(TinyEsm(2, 2), {"pp=2,dp=2", "tp=2,cp=2"}, {"data.token_budget=70"});
}

TEST(TrainerTest, DropoutChangesTheLossButNotValidation) {
  for (const std::string& model :
       {TinyGpt2(2, 2), TinyLlama(2, 1, 2), TinyT5(2, 1, 1), TinyEsm(2, 2)}) {
    const TinyRun run(model);
    const Changes still = {"optimizer.lr=0", "train.steps=1"};
    const StepMetrics with = run.Train(1, "with", still)[0];
    const StepMetrics without = run.Train(1, "without", still + Changes{"model.dropout=0"})[0];
    EXPECT_GT(std::abs(with.loss - without.loss), 10 * kCurveTolerance);
    EXPECT_EQ(with.validation_loss, without.validation_loss);
  }
}

TEST(TrainerTest, RecomputationChangesNoBitAndNeedsLessMemory) {
  const TinyRun run(TinyGpt2(4, 4));
  std::map<bool, int64_t> bytes;
  for (const bool recompute : {false, true}) {
    run.With(1, fmt::format("{}", recompute),
             {fmt::format("model.recompute={}", recompute), "train.micro_batch=8"},
             [&](Trainer& trainer, const Context&) {
               trainer.Fit();
               bytes[recompute] = trainer.session().strategy().memory_bytes();
             });
  }
  EXPECT_THAT(Differences(run.Path("false"), run.Path("true")), IsEmpty());
  EXPECT_LT(bytes[true], bytes[false] * 2 / 3);
}

TEST(TrainerTest, ResumeOnOneLayoutChangesNoBit) {
  const TinyRun run(TinyGpt2(2, 2));
  for (const std::string master : {"", "none", "stored", "remainders"}) {
    SCOPED_TRACE(master);
    Changes job = {"parallel.layout=pp=2", "train.steps=6",        "checkpoint.every=1",
                   "checkpoint.keep=1",    "schedule.kind=cosine", "schedule.warmup_steps=2"};
    if (!master.empty())
      job = job + Changes{"model.dtype=bf16", "optimizer.master_weights=" + master};
    const std::vector<StepMetrics> curve = run.Train(4, "whole" + master, job);
    for (const char* stop : {"train.stop_after=1", "train.stop_after=4", "train.stop_after=0"}) {
      ExpectOnCurve(run.Train(4, "broken" + master, job + Changes{stop}), curve, 0);
    }
    EXPECT_THAT(Differences(run.Path("whole" + master), run.Path("broken" + master)), IsEmpty());
  }
}

// Saves the state that `job` holds once it has resumed, and returns the checkpoint's path.
std::string SaveLoadedState(const TinyRun& run, int ranks, const Changes& job) {
  std::string path = run.Path("loaded");
  run.With(ranks, "moved", job, [&](Trainer& trainer, const Context& context) {
    Save(trainer.session().State(), path, context, {.overwrite = true});
  });
  return path;
}

TEST(TrainerTest, RunThatMovesLoadsExactlyItsStateAndStaysOnTheCurve) {
  for (const std::string& model : {TinyGpt2(4, 4), TinyLlama(4, 1, 4)}) {
    const TinyRun run(model);
    // The job runs past the end of an epoch.
    const Changes job = {"train.global_batch=12", "train.steps=6"};
    const std::vector<StepMetrics> curve = run.Train(1, "alone", job);
    int stop = 0;
    for (const auto& [ranks, change] :
         std::vector<std::pair<int, std::string>>{{4, "parallel.layout=tp=2,pp=2"},
                                                  {3, "optimizer.bucket_size=3000"},
                                                  {1, "train.micro_batch=3"}}) {
      if (stop > 0) {
        EXPECT_THAT(
            Differences(SaveLoadedState(run, ranks, job + Changes{change}), run.Path("moved")),
            IsEmpty());
      }
      stop += 2;
      ExpectOnCurve(run.Train(ranks, "moved",
                              job + Changes{change, fmt::format("train.stop_after={}", stop)}),
                    curve, kCurveTolerance);
    }
  }
}

using Job = std::pair<int, std::string>;  // The number of ranks, and the layout.

void ExpectToResumeAnywhere(const std::string& model, const Job& first,
                            const std::vector<Job>& others) {
  const TinyRun run(model, 400);  // The third step is in another epoch.
  const auto on = [](const Job& job, int stop) -> Changes {
    return {"train.global_batch=6", "train.steps=4", "parallel.layout=" + job.second,
            fmt::format("train.stop_after={}", stop)};
  };
  const std::vector<StepMetrics> curve = run.Train(first.first, "whole", on(first, 0));
  run.Train(first.first, "same", on(first, 1));
  std::filesystem::copy(run.Path("same"), run.Path("moved"),
                        std::filesystem::copy_options::recursive);
  ExpectOnCurve(run.Train(first.first, "same", on(first, 0)), curve, 0);
  EXPECT_THAT(Differences(run.Path("whole"), run.Path("same")), IsEmpty());
  for (int stop = 3; const Job& job : others) {
    EXPECT_THAT(Differences(SaveLoadedState(run, job.first, on(job, 0)), run.Path("moved")),
                IsEmpty());
    ExpectOnCurve(run.Train(job.first, "moved", on(job, stop++)), curve, kCurveTolerance);
  }
}

TEST(TrainerTest, PackedRunResumesOnAnyLayoutWithTheSameSequencesAndMasks) {
  ExpectToResumeAnywhere(TinyEsm(2, 2), {4, "cp=2,dp=2"}, {{3, "dp=3"}, {1, ""}});
}

TEST(TrainerTest, EncoderAndDecoderResumeOnAnyLayout) {
  ExpectToResumeAnywhere(TinyT5(2, 2, 2), {2, "pp=2"}, {{2, "tp=2"}, {1, ""}});
}

TEST(TrainerTest, MasterWeightsSurviveAChangeOfTheirForm) {
  const TinyRun run(TinyLlama(2, 1, 2));
  run.Train(2, "moved", {"model.dtype=bf16"});
  const auto masters = [](const std::string& path) {
    return InPrecision(OpenCheckpoint(path), {DType::kF32});
  };
  for (const Changes& job : {Changes{"model.dtype=f32"},
                             Changes{"model.dtype=bf16", "optimizer.master_weights=stored"}}) {
    const std::string loaded = SaveLoadedState(run, 4, job + Changes{"parallel.layout=tp=2"});
    EXPECT_FALSE(OpenCheckpoint(loaded)->FindTensor("optimizer.remainder.lm_head.weight"));
    EXPECT_TRUE(Diff(*masters(loaded), *masters(run.Path("moved"))).equal());
  }
}

TEST(TrainerTest, Bf16StaysNearTheF32Curve) {
  const TinyRun run(TinyGpt2(4, 2));
  // bf16 has 8 bits of precision, and the loss is about 5.
  ExpectOnCurve(run.Train(4, "bf16", {"model.dtype=bf16", "parallel.layout=tp=2"}),
                run.Train(1, "f32"), 0.03);
}

// Puts a value into rank 1's gradients, once its backward pass has begun.
class Poison final : public Callback {
 public:
  Poison(const Session& session, float value) : session_(session), value_(value) {}

  void OnStepStart(int64_t step) override { step_ = step; }
  void OnMicroBatchStart(const Unit& unit) override {
    if (step_ != 2 || unit != Unit{0, 0, true}) return;
    const Matrix grad = session_.strategy().buckets().buckets().back().grads.Columns(0, 1);
    ASSERT_EQ(grad.dtype, DType::kF32);
    session_.device().Upload(&value_, grad);
  }
  void OnMetrics(const StepMetrics& metrics) override {
    EXPECT_EQ(metrics.skipped, metrics.step == 2);
  }

 private:
  const Session& session_;
  float value_;
  int64_t step_ = 0;
};

TEST(TrainerTest, GradientThatIsNotFiniteOnOneRankSkipsTheStepOnAll) {
  const TinyRun run(TinyLlama(2, 2, 2));
  for (const float value : {std::numeric_limits<float>::infinity(), std::nanf("")}) {
    const std::string name = fmt::format("{}", value);
    run.With(4, name, {"model.dtype=bf16", "parallel.layout=pp=2", "checkpoint.every=1"},
             [&](Trainer& trainer, const Context& context) {
               Poison poison(trainer.session(), value);
               if (context.group().rank() == 1) trainer.AddCallback(poison);
               trainer.Fit();
             });
    EXPECT_EQ(Differences(run.Path(name + "/step-00000001"), run.Path(name + "/step-00000002")),
              (std::vector<std::string>{"loader", "step"}));
    EXPECT_EQ(OpenCheckpoint(run.Path(name))->ReadObject("optimizer.step"), Value(2));
    EXPECT_THAT(testing::Slurp(run.Path(name + "/metrics.jsonl")),
                HasSubstr(R"("grad_norm": null)"));
  }
}

TEST(TrainerTest, ResumePassesOverADamagedStep) {
  const TinyRun run(TinyGpt2(2, 1));
  const Changes job = {"checkpoint.every=1", "model.dtype=bf16"};
  run.Train(1, "whole", job);
  run.Train(1, "damaged", job);
  const std::string shard = testing::ShardsIn(run.Path("damaged/step-00000003"))[0];
  std::string bytes = testing::Slurp(shard);
  std::fill_n(bytes.begin() + std::ssize(bytes) / 4, bytes.size() / 2, 'x');
  testing::Spill(shard, bytes);
  EXPECT_EQ(run.Train(1, "damaged", job).size(), 1);
  EXPECT_THAT(run.notes(), Contains(HasSubstr("passed over")));
  EXPECT_THAT(Differences(run.Path("whole"), run.Path("damaged")), IsEmpty());
}

TEST(TrainerTest, DataThatFailsInTheMiddleOfARunLosesNoStep) {
  const TinyRun run(TinyGpt2(2, 2));
  const std::string tokens = testing::Slurp(run.Path("tokens.npy"));
  const Error error = testing::ErrorOf([&] {
    run.With(2, "run", {"parallel.layout=pp=2"}, [&](Trainer& trainer, const Context& context) {
      trainer.Fit([&] {
        if (context.group().rank() == 0 && trainer.session().step() == 2) {
          testing::Spill(run.Path("tokens.npy"), tokens.substr(0, 70));
        }
        return false;
      });
    });
  });
  EXPECT_THAT(error.what(), HasSubstr("tokens.npy"));
  EXPECT_THAT(error.what(), HasSubstr("saved as " + run.Path("run/step-00000002")));
  testing::Spill(run.Path("tokens.npy"), tokens);
  ExpectOnCurve(run.Train(1, "run"), run.Train(1, "whole"), kCurveTolerance);
}

TEST(TrainerTest, ResumeWarnsOfAnotherSeed) {
  const TinyRun run(TinyGpt2(2, 1));
  run.Train(1, "run", {"train.stop_after=1"});
  run.Train(1, "run", {"train.seed=2"});
  EXPECT_THAT(run.notes(), Contains(HasSubstr("seed was 1 and is now 2")));
}

TEST(TrainerTest, SecondJobInOneRunIsRefused) {
  const TinyRun run(TinyGpt2(2, 1));
  run.With(1, "run", {}, [&](Trainer& first, const Context&) {
    const Error error =
        testing::ErrorOf([&] { const Trainer second(first.config(), {.timeout = Timeout(50)}); });
    EXPECT_TRUE(testing::Says(error, ErrorKind::kAlreadyExists, {"another job is training"}));
    first.Fit();
  });
  EXPECT_EQ(std::ranges::count(testing::Slurp(run.Path("run/metrics.jsonl")), '\n'), 3);
}

TEST(TrainerTest, CallbacksFireAroundStepsAndMicroBatches) {
  struct Events final : Callback {
    void OnStepStart(int64_t step) override { text += fmt::format("start{} ", step); }
    void OnMicroBatchStart(const Unit& unit) override {
      text += fmt::format("{}{}(", unit.backward ? 'B' : 'F', unit.micro_batch);
    }
    void OnOutput(int, const Matrix&) override { text += "output"; }
    void OnMicroBatchEnd(const Unit&) override { text += ") "; }
    void OnOptimizerStep() override { text += "update "; }
    void OnMetrics(const StepMetrics& metrics) override {
      text += fmt::format("metrics{} ", metrics.step);
    }
    void OnStepEnd(const StepEnd& end) override { text += end.is_saved ? "saved" : "end "; }

    std::string text;
  } events;
  TinyRun(TinyGpt2(2, 1))
      .With(1, "run", {"train.micro_batch=4"}, [&](Trainer& trainer, const Context&) {
        trainer.AddCallback(events);
        trainer.Fit([&] { return events.text.find("start2") != std::string::npos; });
      });
  EXPECT_EQ(events.text,
            "start1 F0(output) B0() F1(output) B1() update metrics1 end "
            "start2 F0(output) B0() F1(output) B1() update metrics2 saved");
}

}  // namespace
}  // namespace shardkeep::train
