// These tests run real NCCL between two processes that share one GPU and talk over loopback. The
// same bodies run in two processes on the CPU, and in two threads under the emulator.
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include <gmock/gmock.h>

#include "tests/cuda/gpus.h"
#include "tests/cuda/two_processes.h"
#include "tests/support/matchers.h"
#include "tests/train/loop/tiny_run.h"
#include "train/device/bf16.h"
#include "train/loop/open_device.h"

namespace shardkeep::train {
namespace {

using testing::FailureInTwoProcesses;
using ::testing::HasSubstr;

// Returns the bytes of the whole numbers value(0) to value(count - 1) as `dtype`.
std::vector<uint8_t> WholeNumbers(DType dtype, int64_t count,
                                  const std::function<int64_t(int64_t)>& value) {
  std::string bytes;
  for (int64_t i = 0; i < count; ++i) {
    const auto number = static_cast<float>(value(i));
    if (dtype == DType::kF64) AppendScalar(bytes, double{number});
    if (dtype == DType::kF32) AppendScalar(bytes, number);
    if (dtype == DType::kBF16) AppendScalar(bytes, RoundToBf16(number));
  }
  return {bytes.begin(), bytes.end()};
}

// Checks every collective and both directions of a transfer, on parts of `part` elements. The terms
// are so small that their sums are exact even in BF16. The calls alternate between two groups, and
// are all in flight together.
void ExpectExactCalls(Device& device, Memory& memory, Collectives& first, Collectives& second,
                      DType dtype, int64_t part) {
  const int rank = first.rank();
  const auto term = [](int64_t of, int64_t i) { return of == 0 ? i % 61 - 20 : 64 + i % 53; };
  const auto sum = [&](int64_t i) { return term(0, i) + term(1, i); };
  const std::vector<uint8_t> own =
      WholeNumbers(dtype, 2 * part, [&](int64_t i) { return term(rank, i); });
  const auto place = [&] {
    Buffer x = memory.Take(dtype, 1, 2 * part);
    device.Upload(own.data(), x);
    return x;
  };
  const auto mine = [&](const Matrix& whole) { return whole.Columns(rank * part, part); };
  const Buffer input = place();
  const Buffer reduced = place();
  const Buffer scattered_in_place = place();
  const Buffer gathered_in_place = place();
  const Buffer scattered = memory.Zeros(dtype, 1, part);
  const Buffer gathered = memory.Zeros(dtype, 1, 2 * part);
  const Buffer received = memory.Zeros(dtype, 1, 2 * part);

  first.AllReduce(reduced);
  second.ReduceScatter(scattered_in_place, mine(scattered_in_place));
  first.ReduceScatter(input, scattered);
  second.AllGather(mine(gathered_in_place), gathered_in_place);
  const Collectives::Ticket last = first.AllGather(mine(input), gathered);
  if (rank == 0) second.Send(input, 1);
  const Collectives::Ticket arrival = second.Receive(received, 1 - rank);
  second.Await(rank == 1 ? second.Send(input, 0) : arrival);
  first.Await(last);

  const auto expect = [&](const char* what, const Matrix& x,
                          const std::function<int64_t(int64_t)>& value) {
    std::vector<uint8_t> found(x.size_bytes());
    device.WaitFor(device.Download(x, found.data()));
    EXPECT_TRUE(found == WholeNumbers(dtype, x.size(), value))
        << what << " of " << part << " elements of " << DTypeName(dtype);
  };
  const auto own_sum = [&](int64_t i) { return sum(rank * part + i); };
  const auto joined = [&](int64_t i) { return term(i / part, i); };
  expect("an all-reduce", reduced, sum);
  expect("a reduce-scatter in place", mine(scattered_in_place), own_sum);
  expect("a reduce-scatter", scattered, own_sum);
  expect("an all-gather in place", gathered_in_place, joined);
  expect("an all-gather", gathered, joined);
  expect("a receive", received, [&](int64_t i) { return term(1 - rank, i); });
  expect("the input", input, [&](int64_t i) { return term(rank, i); });
}

// NCCL chooses its protocol and its number of channels by the size, so the sizes go up to
// `largest`.
testing::RankBody ExactCollectives(const std::string& kind, int64_t largest) {
  return [=](const Context& context, int) {
    const std::unique_ptr<Device> device = OpenDevice(kind, false, context);
    Memory memory(*device);
    const auto first = device->Connect(*context.communicator, context.timeout);
    const auto second = device->Connect(*context.communicator, context.timeout);
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF64}) {
      for (const int64_t part : {int64_t{1}, int64_t{13}, largest / 64, largest}) {
        ExpectExactCalls(*device, memory, *first, *second, dtype, part);
      }
    }
  };
}

std::vector<StepMetrics> TrainTogether(const std::string& config, const TinyRun::Changes& changes,
                                       const Context& context) {
  struct Log final : Callback {
    void OnMetrics(const StepMetrics& metrics) override { steps.push_back(metrics); }
    std::vector<StepMetrics> steps;
  } log;
  Trainer trainer(ReadConfig(config, changes, context), context);
  trainer.AddCallback(log);
  trainer.Fit();
  return log.steps;
}

// Trains a GPT-2 in `layout`, which must follow the curve of one CPU. Then it resumes the first
// step, which was saved in the background, with new communicators. That must change no bit.
testing::RankBody TrainingAndResume(const std::string& kind, const TinyRun::Changes& layout) {
  return [=](const Context& context, int rank) {
    std::optional<TinyRun> run;
    if (rank == 0) run.emplace(TinyGpt2(2, 2));
    const std::string config = context.group().OnRoot([&] { return run->Path("run.toml"); });
    const TinyRun::Changes batch = {"train.global_batch=4", "train.micro_batch=1"};
    const auto train = [&](const std::string& name) {
      return TrainTogether(config,
                           batch + layout +
                               TinyRun::Changes{"data.path=tokens.npy", "train.device=" + kind,
                                                "optimizer.bucket_size=1KiB", "checkpoint.every=1",
                                                "checkpoint.dir=" + name},
                           context);
    };
    const std::vector<StepMetrics> unbroken = train("unbroken");
    context.group().OnRoot([&] {
      std::filesystem::create_directory(run->Path("resumed"));
      std::filesystem::copy(run->Path("unbroken/step-00000001"),
                            run->Path("resumed/step-00000001"));
    });
    const std::vector<StepMetrics> resumed = train("resumed");
    context.group().OnAll([] {});
    EXPECT_EQ(unbroken.size(), 3);
    EXPECT_EQ(resumed.size(), 2);
    ExpectOnCurve(resumed, unbroken, 0);
    if (rank != 0) return;
    EXPECT_THAT(Differences(run->Path("unbroken"), run->Path("resumed")), ::testing::IsEmpty());
    // The tolerance allows for another order of additions in FP32.
    ExpectOnCurve(unbroken, run->Train(1, "cpu", batch), 1e-4);
  };
}

testing::RankBody DataParallelRun(const std::string& kind) {
  return TrainingAndResume(kind, {"parallel.layout=dp=2"});
}

testing::RankBody TensorParallelRun(const std::string& kind) {
  return TrainingAndResume(kind, {"parallel.layout=tp=2", "parallel.sequence_parallel=true"});
}

testing::RankBody PipelinedRun(const std::string& kind) {
  return TrainingAndResume(kind, {"parallel.layout=pp=2"});
}

// Rank 1 joins one all-reduce, and stays away from the second, which must time out.
testing::RankBody RankThatStaysAway(Timeout timeout) {
  return [=](const Context& context, int rank) {
    const std::unique_ptr<Device> device = OpenDevice("cuda", false, context);
    Memory memory(*device);
    const Buffer x = memory.Zeros(DType::kF32, 1, 1);
    const auto sum = [&](Collectives& ranks) {
      float value = 0;
      ranks.Await(ranks.AllReduce(x));
      device->WaitFor(device->Download(x, &value));
    };
    // The first group bears the cost of loading NCCL's kernels, without the short time-out.
    const auto patient = device->Connect(*context.communicator, context.timeout);
    sum(*patient);
    const auto ranks = device->Connect(*context.communicator, timeout);
    sum(*ranks);
    context.group().OnAll([] {});
    if (rank == 0) {
      EXPECT_THAT(testing::ErrorOf([&] { sum(*ranks); }),
                  testing::IsError(ErrorKind::kDevice, "s for other ranks in an all-reduce"));
    }
    context.group().OnAll([] {});
  };
}

void ExpectToPassInTwoProcesses(const testing::RankBody& body,
                                const testing::TwoProcesses& job = {}) {
  const std::string failure = FailureInTwoProcesses(job, body);
  EXPECT_TRUE(failure.empty()) << failure;
}

class TwoProcessNcclTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!testing::TestsCuda() || testing::Emulator() != nullptr) {
      GTEST_SKIP() << "real NCCL needs a GPU, and SHARDKEEP_TEST_DEVICE is not 'gpu'";
    }
    SHARDKEEP_NEEDS_GPUS(1);
  }

  static void ExpectToPassOnOneGpu(const testing::RankBody& body, Environment variables = {}) {
    const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
    const std::string gpus = visible != nullptr ? visible : "0";
    variables.insert({{"CUDA_VISIBLE_DEVICES", gpus.substr(0, gpus.find(','))},
                      // NCCL's own sockets on loopback carry everything.
                      {"NCCL_NET", "Socket"},
                      {"NCCL_NET_PLUGIN", "none"},
                      {"NCCL_IB_DISABLE", "1"},
                      {"NCCL_SOCKET_IFNAME", "=lo"},
                      {"NCCL_SOCKET_FAMILY", "AF_INET"},
                      // NCCL would take two hosts in one NVLink domain for a single host.
                      {"NCCL_MNNVL_ENABLE", "0"},
                      // This service would listen on a fixed port, which the two hosts share.
                      {"NCCL_RAS_ENABLE", "0"}});
    testing::TwoProcesses job{{variables, variables}};
    // NCCL refuses two ranks on one GPU only if it takes them for ranks of one host.
    job.variables[0]["NCCL_HOSTID"] = "first-host";
    job.variables[1]["NCCL_HOSTID"] = "second-host";
    ExpectToPassInTwoProcesses(body, job);
  }
};

TEST_F(TwoProcessNcclTest, CollectivesAreExact) {
  ExpectToPassOnOneGpu(ExactCollectives("cuda", 1'500'007));
}

TEST_F(TwoProcessNcclTest, CollectivesAreExactOnOneStream) {
  ExpectToPassOnOneGpu(ExactCollectives("cuda", 100'003), {{"NCCL_LAUNCH_ORDER_IMPLICIT", "0"}});
}

TEST_F(TwoProcessNcclTest, DataParallelRunResumesBitForBit) {
  ExpectToPassOnOneGpu(DataParallelRun("cuda"));
}

TEST_F(TwoProcessNcclTest, TensorParallelRunResumesBitForBit) {
  ExpectToPassOnOneGpu(TensorParallelRun("cuda"));
}

TEST_F(TwoProcessNcclTest, PipelinedRunResumesBitForBit) {
  ExpectToPassOnOneGpu(PipelinedRun("cuda"));
}

TEST_F(TwoProcessNcclTest, RankThatStaysAwayIsATimeOut) {
  ExpectToPassOnOneGpu(RankThatStaysAway(std::chrono::seconds(8)));
}

TEST(TwoProcessCpuTest, CollectivesAreExact) {
  ExpectToPassInTwoProcesses(ExactCollectives("cpu", 20'011));
}

TEST(TwoProcessCpuTest, DataParallelRunResumesBitForBit) {
  ExpectToPassInTwoProcesses(DataParallelRun("cpu"));
}

TEST(TwoProcessCpuTest, TensorParallelRunResumesBitForBit) {
  ExpectToPassInTwoProcesses(TensorParallelRun("cpu"));
}

TEST(TwoProcessCpuTest, PipelinedRunResumesBitForBit) {
  ExpectToPassInTwoProcesses(PipelinedRun("cpu"));
}

TEST(TwoProcessCpuTest, FailureOrEarlyExitOfOneRankIsReported) {
  const std::string failure = FailureInTwoProcesses({}, [](const Context&, int rank) {
    if (rank == 0) std::_Exit(0);
    ADD_FAILURE() << "the sum is wrong";
  });
  if (testing::IsOneOfTwoProcesses()) return;
  EXPECT_THAT(failure, HasSubstr("Rank 0 did not come to the end"));
  EXPECT_THAT(failure, HasSubstr("Rank 1 failed"));
  EXPECT_THAT(failure, HasSubstr("the sum is wrong"));
}

TEST(TwoProcessCpuTest, HangIsAFailureAndLeavesNoProcess) {
  const std::string failure = FailureInTwoProcesses({.time_limit = std::chrono::seconds(1)},
                                                    [](const Context&, int) { pause(); });
  EXPECT_THAT(failure, HasSubstr("Rank 0 did not end in time"));
  EXPECT_THAT(failure, HasSubstr("Rank 1 did not end in time"));
  EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1);
  EXPECT_EQ(errno, ECHILD);
}

using EmulatorTwoRanksTest = testing::EmulatorTest;

TEST_F(EmulatorTwoRanksTest, BodiesOfTheTestsForRealNcclPass) {
  const Context quiet{.threads = 1, .on_note = [](const Note&) {}};
  testing::RunRanks(2, ExactCollectives("cuda", 1009), quiet);
  testing::RunRanks(2, DataParallelRun("cuda"), quiet);
  testing::RunRanks(2, TensorParallelRun("cuda"), quiet);
  testing::RunRanks(2, PipelinedRun("cuda"), quiet);
  testing::RunRanks(2, RankThatStaysAway(std::chrono::seconds(2)), quiet);
}

}  // namespace
}  // namespace shardkeep::train
