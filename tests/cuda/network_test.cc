// These tests cover collectives through NCCL, and how they fail.
#include <chrono>
#include <latch>
#include <thread>

#include <gmock/gmock.h>

#include "tests/cuda/gpus.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/ops/comparison.h"

namespace shardkeep::train {
namespace {

using testing::Emulator;
using testing::ErrorOf;
using testing::IsError;
using testing::OpenGpu;
using CudaNetworkTest = testing::CudaTest;
using EmulatorNetworkTest = testing::EmulatorTest;

constexpr Timeout kPatient = std::chrono::minutes(2);

// Checks the collectives on `size` ranks with small whole numbers, whose sums are exact in any
// order and dtype.
void ExpectCollectivesOn(int size) {
  testing::RunRanks(size, [&](const Context& context, int rank) {
    const auto device = OpenGpu({.ordinal = rank, .nccl_for_one_rank = true});
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      Bench bench(*device, dtype);
      const std::unique_ptr<Collectives> ranks = device->Connect(*context.communicator, kPatient);
      for (const int64_t part : {0, 1, 13}) {
        const auto table = [&](const std::function<double(int64_t)>& value) {
          Table values{1, part * size};
          for (int64_t i = 0; i < values.columns; ++i) values(0, i) = value(i);
          return values;
        };
        const Table own = table([&](int64_t i) { return i % 7 + 8 * rank; });
        const Table sums = table([&](int64_t i) { return i % 7 * size + 4 * size * (size - 1); });
        const Operand reduced = bench.Place(own);
        const Operand gathered = bench.Place(own);
        const Operand received = bench.Output(1, part * size);
        ranks->AllReduce(reduced);
        ranks->ReduceScatter(gathered, gathered.Columns(rank * part, part));
        ranks->Await(ranks->AllGather(gathered.Columns(rank * part, part), gathered));
        bench.Expect("all-reduce", reduced, sums, 0);
        bench.Expect("reduce-scatter and all-gather", gathered, sums, 0);
        if (rank > 0) ranks->Await(ranks->Receive(received, rank - 1));
        if (rank + 1 < size) ranks->Await(ranks->Send(bench.Place(own), rank + 1));
        if (rank == 0) continue;
        bench.Expect("receive", received, table([&](int64_t i) { return own(0, i) - 8; }), 0);
      }
    }
  });
}

TEST_F(CudaNetworkTest, OneRankGoesThroughNccl) { ExpectCollectivesOn(1); }

TEST_F(CudaNetworkTest, RanksSumGatherAndSend) {
  SHARDKEEP_NEEDS_GPUS(2);
  ExpectCollectivesOn(2);
  if (testing::LackOfGpus(3).empty()) ExpectCollectivesOn(3);
}

// Returns the error of rank 0 when it waits for an all-reduce that rank 1 never joins, with an
// all-reduce of another group queued behind it. Unless the groups are connected by an earlier call,
// the first all-reduce hangs on the host.
Error ErrorOfLoneRank(Timeout timeout, bool are_connected, const std::function<void()>& meanwhile) {
  std::optional<Error> error;
  std::latch has_failed(1);
  testing::RunRanks(2, [&](const Context& context, int rank) {
    const auto device = OpenGpu({.ordinal = rank});
    Bench bench(*device, DType::kF32);
    const Operand x = bench.Random(1, 4);
    const auto first = device->Connect(*context.communicator, timeout);
    const auto second = device->Connect(*context.communicator, timeout);
    if (are_connected) {
      first->Await(first->AllReduce(x));
      second->Await(second->AllReduce(x));
      bench.Fetch(x);
    }
    context.group().OnAll([] {});
    if (rank == 1) return has_failed.wait();
    error = ErrorOf([&] {
      second->Await(second->AllReduce(x));
      first->Await(first->AllReduce(x));
      meanwhile();
      bench.Fetch(x);
    });
    has_failed.count_down();
    EXPECT_STREQ(ErrorOf([&] { first->AllReduce(x); }).what(), error->what());
  });
  return error.value();
}

TEST_F(EmulatorNetworkTest, RankThatNeverComesIsATimeOut) {
  EXPECT_THAT(ErrorOfLoneRank(std::chrono::seconds(3), true, [] {}),
              IsError(ErrorKind::kDevice, "waited 3 s for other ranks in an all-reduce"));
}

TEST_F(EmulatorNetworkTest, AsynchronousErrorEndsTheWait) {
  EXPECT_THAT(ErrorOfLoneRank(kPatient, true, [] { Emulator()->Set({.network_is_down = true}); }),
              IsError(ErrorKind::kDevice, "there was a network error"));
}

TEST_F(EmulatorNetworkTest, RankThatNeverConnectsIsATimeOut) {
  EXPECT_THAT(ErrorOfLoneRank(std::chrono::seconds(2), false, [] {}),
              IsError(ErrorKind::kDevice, "waited 2 s for other ranks in an all-reduce"));
}

TEST_F(EmulatorNetworkTest, StartThatHangsIsATimeOut) {
  Emulator()->Set({.nccl_calls_hang = true});
  const auto device = OpenGpu({.nccl_for_one_rank = true});
  EXPECT_THAT(ErrorOf([&] { device->Connect(SingleProcess(), std::chrono::milliseconds(100)); }),
              IsError(ErrorKind::kDevice, "waited 0.1 s for other ranks in its start"));
}

TEST_F(EmulatorNetworkTest, EndThatHangsIsGivenUp) {
  const auto device = OpenGpu({.nccl_for_one_rank = true});
  auto ranks = device->Connect(SingleProcess(), std::chrono::seconds(2));
  Emulator()->Set({.nccl_calls_hang = true});
  ranks.reset();
  EXPECT_THAT(ErrorOf([&] { device->Connect(SingleProcess(), kPatient); }),
              IsError(ErrorKind::kDevice, "in its end"));
}

// The fixture lets the call go on after the device is gone. Its operand and its stream must still
// be valid then, and its communicator must be aborted.
TEST_F(EmulatorNetworkTest, CallThatHangsIsLeftBehindAfterAnAsynchronousError) {
  const auto device = OpenGpu({.nccl_for_one_rank = true});
  Bench bench(*device, DType::kF32);
  const auto ranks = device->Connect(SingleProcess(), kPatient);
  Emulator()->Set({.nccl_calls_hang = true});
  Emulator()->TakeCounts();
  const std::jthread saboteur([] {
    while (Emulator()->TakeCounts().nccl_calls == 0) std::this_thread::yield();
    Emulator()->Set({.network_is_down = true, .nccl_calls_hang = true});
  });
  EXPECT_THAT(ErrorOf([&] { ranks->AllReduce(bench.Random(1, 4)); }),
              IsError(ErrorKind::kDevice, "there was a network error"));
}

void HangWithAKernelInFlight() {
  const auto device = OpenGpu({.nccl_for_one_rank = true});
  Bench bench(*device, DType::kF32);
  const Operand x = bench.Random(1, 4);
  const auto ranks = device->Connect(SingleProcess(), std::chrono::seconds(2));
  ranks->AllReduce(x);
  Emulator()->Set({.nccl_calls_hang = true});
  ranks->AllReduce(x);
}

TEST_F(EmulatorNetworkTest, KernelThatCannotBeAbortedEndsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(HangWithAKernelInFlight(), ::testing::ExitedWithCode(2),
              "waited 2 s .* NCCL cannot be aborted");
}

TEST_F(EmulatorNetworkTest, StandInNoticesRanksThatDisagree) {
  testing::RunRanks(2, [](const Context& context, int rank) {
    const auto device = OpenGpu({.ordinal = rank});
    Bench bench(*device, DType::kF32);
    const Operand x = bench.Random(1, 4 + rank);
    device->Connect(*context.communicator, kPatient)->AllReduce(x);
  });
  EXPECT_THAT(Emulator()->TakeViolations(),
              ::testing::ElementsAre(::testing::HasSubstr("same calls")));
}

}  // namespace
}  // namespace shardkeep::train
