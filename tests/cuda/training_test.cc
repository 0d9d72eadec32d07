// These tests compare whole runs on the CUDA back end with those of the CPU and of transformers.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "convert/open_source.h"
#include "tests/cuda/gpus.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/loop/tiny_run.h"
#include "train/eval/evaluate.h"

namespace shardkeep::train {
namespace {

using testing::Emulator;
using ::testing::IsEmpty;
using CudaTrainingTest = testing::CudaTest;
using EmulatorTrainingTest = testing::EmulatorTest;
using Changes = TinyRun::Changes;

constexpr double kCpuTolerance = 1e-4;

// Returns settings with few samples, since the emulator is slow.
const Changes& Small() {
  static const Changes changes = {"train.global_batch=4", "train.micro_batch=2"};
  return changes;
}

Changes OnGpus(const Changes& changes = {}) {
  return Small() + changes + Changes{"train.device=cuda"};
}

struct Job {
  int ranks;
  Changes changes;
};

void ExpectOnTheCpusCurve(const std::vector<Job>& jobs, const std::vector<std::string>& models = {
                                                            TinyGpt2(4, 4), TinyLlama(4, 2, 4)}) {
  for (const std::string& model : models) {
    const TinyRun run(model);
    const std::vector<StepMetrics> curve = run.Train(1, "cpu", Small());
    for (int i = 0; const auto& [ranks, changes] : jobs) {
      SCOPED_TRACE(::testing::PrintToString(changes));
      const std::vector<StepMetrics> steps = run.Train(ranks, std::to_string(++i), OnGpus(changes));
      EXPECT_EQ(steps.size(), curve.size());
      ExpectOnCurve(steps, curve, kCpuTolerance);
    }
  }
}

TEST_F(CudaTrainingTest, OneGpuFollowsTheCpusCurve) { ExpectOnTheCpusCurve({{1, {}}}); }

TEST_F(CudaTrainingTest, TwoGpusFollowTheCpusCurve) {
  SHARDKEEP_NEEDS_GPUS(2);
  ExpectOnTheCpusCurve({{2, {}}, {2, {"parallel.layout=pp=2,vpp=2", "model.recompute=true"}}});
}

TEST_F(CudaTrainingTest, FourGpusFollowTheCpusCurve) {
  SHARDKEEP_NEEDS_GPUS(4);
  ExpectOnTheCpusCurve({{4, {"parallel.layout=tp=2,pp=2", "parallel.sequence_parallel=true"}},
                        {4, {"parallel.layout=tp=2", "optimizer.distributed_size=1"}}});
}

TEST_F(CudaTrainingTest, EncoderAndDecoderOrPacksFollowTheCpusCurve) {
  ExpectOnTheCpusCurve({{1, {}}}, {TinyT5(2, 1, 2, true), TinyEsm(2, 2)});
}

TEST_F(CudaTrainingTest, ContextParallelGpusFollowTheCpusCurve) {
  SHARDKEEP_NEEDS_GPUS(4);
  ExpectOnTheCpusCurve({{4, {"parallel.layout=cp=2,pp=2"}}}, {TinyLlama(2, 1, 2)});
  ExpectOnTheCpusCurve({{4, {"parallel.layout=cp=2,tp=2"}}}, {TinyEsm(2, 1)});
  ExpectOnTheCpusCurve({{4, {"parallel.layout=pp=4"}}, {2, {"parallel.layout=cp=2"}}},
                       {TinyT5(2, 2, 2)});
}

// The attention heads suit the tensor cores. A real GPU gets sizes that fill it.
TEST_F(CudaTrainingTest, Bf16FollowsTheCpusCurveWithinItsRounding) {
  const bool is_real = Emulator() == nullptr;
  const int length = is_real ? 512 : 24;
  const TinyRun run(
      fmt::format(R"({{"model_type": "gpt2", "vocab_size": 150, "n_positions": 512, "n_layer": 1,
                       "n_embd": {}, "n_head": {}}})",
                  is_real ? 320 : 32, is_real ? 5 : 2),
      length * 100);
  const Changes changes = {"model.dtype=bf16", "optimizer.lr=1e-4",
                           fmt::format("data.seq_len={}", length),
                           is_real ? "train.global_batch=40" : "train.global_batch=2",
                           is_real ? "train.micro_batch=40" : "train.micro_batch=2"};
  ExpectOnCurve(run.Train(1, "gpu", OnGpus(changes)), run.Train(1, "cpu", changes), 0x1p-6);
  EXPECT_THAT(run.notes(), ::testing::Not(::testing::Contains(::testing::HasSubstr("warning"))));
}

void ExpectExactResume(const std::string& model, int ranks, const Changes& changes) {
  const TinyRun run(model);
  const Changes all = OnGpus(changes + Changes{"checkpoint.every=1"});
  const std::vector<StepMetrics> unbroken = run.Train(ranks, "unbroken", all);
  // The first step was saved in the background, while the second one ran.
  std::filesystem::create_directory(run.Path("resumed"));
  std::filesystem::copy(run.Path("unbroken/step-00000001"), run.Path("resumed/step-00000001"));
  const std::vector<StepMetrics> resumed = run.Train(ranks, "resumed", all);
  EXPECT_EQ(resumed.size(), 2);
  ExpectOnCurve(resumed, unbroken, 0);
  EXPECT_THAT(Differences(run.Path("unbroken"), run.Path("resumed")), IsEmpty());
}

TEST_F(CudaTrainingTest, AsynchronousSaveResumesBitForBit) {
  ExpectExactResume(TinyGpt2(2, 1), 1, {});
  ExpectExactResume(TinyLlama(2, 1, 1), 1, {"model.dtype=bf16"});
  ExpectExactResume(TinyT5(2, 1, 1), 1, {"model.dtype=bf16"});
  ExpectExactResume(TinyEsm(2, 1), 1, {"model.dtype=bf16"});
}

TEST_F(CudaTrainingTest, AsynchronousSaveResumesBitForBitOnFourGpus) {
  SHARDKEEP_NEEDS_GPUS(4);
  ExpectExactResume(TinyGpt2(2, 2), 4, {"parallel.layout=pp=2", "model.dtype=bf16"});
  ExpectExactResume(TinyLlama(2, 2, 1), 4, {"parallel.layout=tp=2"});
}

TEST_F(CudaTrainingTest, RunMovesBetweenCpuAndGpu) {
  const TinyRun run(TinyLlama(2, 2, 2));
  const std::vector<StepMetrics> curve = run.Train(1, "cpu", Small());
  run.Train(2, "moving", Small() + Changes{"train.stop_after=1", "parallel.layout=tp=2"});
  run.With(1, "moving", OnGpus(), [&](Trainer& trainer, const Context& context) {
    Save(trainer.session().State(), run.Path("loaded"), context);
  });
  EXPECT_THAT(Differences(run.Path("moving"), run.Path("loaded")), IsEmpty());
  ExpectOnCurve(run.Train(1, "moving", OnGpus({"train.stop_after=2"})), curve, kCpuTolerance);
  ExpectOnCurve(run.Train(2, "moving", Small()), curve, kCpuTolerance);
}

class StepCounter final : public Callback {
 public:
  void OnStepStart(int64_t step) override {
    const emulator::Counts since_update = Emulator()->TakeCounts();
    // Steps 1 and 2 fill the pools. After that, a step waits only for the metrics of the step
    // before.
    if (step <= 3) return;
    EXPECT_EQ(since_update.allocations, 0);
    EXPECT_LE(since_update.waits, 1);
    EXPECT_EQ(since_update.drains, 0);
  }

  void OnOptimizerStep() override { counts.push_back(Emulator()->TakeCounts()); }

  std::vector<emulator::Counts> counts;
};

TEST_F(EmulatorTrainingTest, StepNeitherAllocatesNorWaitsForItself) {
  const std::vector<std::pair<std::string, Job>> cases = {
      {TinyGpt2(2, 2), {1, {"model.dtype=bf16"}}},
      {TinyGpt2(2, 2), {4, {"parallel.layout=pp=2"}}},
      {TinyGpt2(2, 2), {2, {"parallel.layout=tp=2"}}},
      {TinyT5(2, 1, 1), {2, {"parallel.layout=cp=2"}}},
      {TinyEsm(2, 1), {1, {}}}};
  for (const auto& [model, job] : cases) {
    TinyRun(model).With(
        job.ranks, "run", OnGpus(job.changes + Changes{"train.steps=5"}),
        [is_alone = job.ranks == 1](Trainer& trainer, const Context&) {
          StepCounter counter;
          trainer.AddCallback(counter);
          trainer.Fit();
          ASSERT_EQ(counter.counts.size(), 5);
          EXPECT_GT(counter.counts[0].allocations, 0);
          for (const emulator::Counts& step : std::span(counter.counts).subspan(1)) {
            EXPECT_EQ(step.allocations, 0);
            EXPECT_EQ(step.waits, 0);
            EXPECT_GT(step.kernels, 0);
            EXPECT_GT(step.blas_calls, 0);
            EXPECT_EQ(step.nccl_calls == 0, is_alone);
          }
        });
  }
}

TEST_F(EmulatorTrainingTest, NothingIsSavedFromAStepInWhichTheNetworkFailed) {
  struct Saboteur final : Callback {
    void OnStepStart(int64_t step) override {
      if (step == 2) Emulator()->Set({.network_is_down = true});
    }
  } saboteur;
  const TinyRun run(TinyGpt2(2, 1));
  const Changes changes = OnGpus({"checkpoint.every=1", "checkpoint.async=false"});
  run.With(2, "run", changes, [&](Trainer& trainer, const Context&) {
    trainer.AddCallback(saboteur);
    EXPECT_THAT(testing::ErrorOf([&] { trainer.Fit(); }),
                testing::IsError(ErrorKind::kDevice, "NCCL failed"));
  });
  EXPECT_THAT(testing::NamesIn(run.Path("run")),
              ::testing::ElementsAre("metrics.jsonl", "step-00000001", "tensorboard"));
}

TEST_F(EmulatorTrainingTest, DeviceThatFailsInValidationIsNotTakenForBadData) {
  struct Saboteur final : Callback {
    void OnOptimizerStep() override { is_validating = true; }
    void OnMicroBatchStart(const Unit&) override {
      if (is_validating) throw Error(ErrorKind::kDevice, "the GPU fell off the bus.");
    }
    bool is_validating = false;
  } saboteur;
  const TinyRun run(TinyGpt2(2, 1));
  run.With(1, "run", OnGpus({"train.steps=1"}), [&](Trainer& trainer, const Context&) {
    trainer.AddCallback(saboteur);
    EXPECT_STREQ(testing::ErrorOf([&] { trainer.Fit(); }).what(), "the GPU fell off the bus.");
  });
}

std::vector<float> FloatsOf(const Source& source, const std::string& name) {
  const std::string bytes = testing::ReadWhole(source, name);
  std::vector<float> values(bytes.size() / sizeof(float));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

// Expects the logits, the loss and every gradient to match those of transformers, within 1e-4 of
// each tensor's largest value.
void ExpectTransformersResults(int ranks, const std::string& layout) {
  // scripts/gpu-check packs the fixtures here.
  std::string fixtures = testing::BesideProgram("../fixtures");
  if (!std::filesystem::exists(fixtures)) fixtures = testing::BesideProgram(SHARDKEEP_FIXTURES);
  for (const char* name : {"hf_gpt2", "hf_llama_gqa", "hf_t5", "hf_esm_rotary"}) {
    const std::string reference = fmt::format("{}/{}/reference.safetensors", fixtures, name);
    if (!std::filesystem::exists(reference)) {
      const char* const required = std::getenv("SHARDKEEP_REQUIRE_ALL");
      ASSERT_STRNE(required, "1") << reference << " is missing";
      GTEST_SKIP() << reference << " is missing";
    }
    const testing::TempDir directory;
    testing::RunRanks(ranks, [&](const Context& context, int) {
      Evaluate({.path = fmt::format("{}/{}/checkpoint", fixtures, name),
                .batch = reference,
                .layout = layout,
                .sequence_parallel = true,
                .device = "cuda",
                .out = directory / "out.safetensors",
                .grads = true},
               context);
    });
    const SourcePtr expected = OpenSource(reference);
    const SourcePtr found = OpenSource(directory / "out.safetensors");
    EXPECT_GT(found->tensors().size(), 30);
    for (const TensorInfo& tensor : expected->tensors()) {
      if (tensor.dtype != DType::kF32) continue;
      const std::vector<float> want = FloatsOf(*expected, tensor.name);
      const std::vector<float> got = FloatsOf(*found, tensor.name);
      float largest = 0;
      for (const float value : want) largest = std::max(largest, std::abs(value));
      EXPECT_TRUE(std::ranges::equal(
          got, want, [&](float a, float b) { return std::abs(a - b) <= 1e-4 * largest; }))
          << name << ": " << tensor.name;
    }
  }
}

TEST_F(CudaTrainingTest, FixturesMatchTransformers) { ExpectTransformersResults(1, ""); }

TEST_F(CudaTrainingTest, FixturesMatchTransformersOnSeveralGpus) {
  SHARDKEEP_NEEDS_GPUS(4);
  ExpectTransformersResults(3, "");
  ExpectTransformersResults(4, "tp=2,pp=2,vpp=2");
}

}  // namespace
}  // namespace shardkeep::train
