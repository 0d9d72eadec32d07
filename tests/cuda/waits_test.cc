// These tests check that the emulator would show it if any barrier or wait in cuda/ were missing.
#include <array>

#include "ckpt/shardkeep.h"
#include "tests/cuda/gpus.h"
#include "tests/cuda/state_on_device.h"
#include "tests/support/files.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/ops/comparison.h"

namespace shardkeep::train {
namespace {

using testing::Emulator;
using EmulatorWaitsTest = testing::EmulatorTest;

void UseKernels(Bench& bench) {
  constexpr int32_t kTokens = 70;
  const Operand out = bench.Output(kTokens, 8);
  bench.ops().Attend({.q = bench.Random(kTokens, 8),
                      .k = bench.Random(kTokens, 8),
                      .v = bench.Random(kTokens, 8),
                      .head_size = 8,
                      .offsets = bench.Vector<int32_t>(DType::kI32, {0, kTokens}),
                      .max_length = kTokens,
                      .log_sums = bench.DenseOutput(kTokens, 1)},
                     out);
  bench.Fetch(out);

  const Operand sums = bench.Random(1, 300);
  bench.ops().BiasBackward(bench.Random(9, 300), sums);
  bench.Fetch(sums);

  const Matrix statistics = bench.DenseOutput(2, kSoftmaxStatistics);
  bench.ops().SummarizeLogits(
      {bench.Random(2, 2000), 0, 2000, bench.Vector<int32_t>(DType::kI32, {1, 2})}, statistics);
  bench.Fetch(statistics);
}

// Runs a little of everything on two ranks, and returns all the results.
std::string Outcome() {
  const testing::TempDir directory;
  std::array<std::string, 2> records;
  std::vector<std::string> notes;
  const std::optional<Error> error = testing::TryRanks(2, [&](const Context& context, int rank) {
    const auto device = testing::OpenGpu(
        {.ordinal = rank, .on_note = [&](const std::string& note) { notes.push_back(note); }});
    Bench bench(*device, DType::kBF16, Bench::Layout::kAligned);
    if (rank == 0) UseKernels(bench);
    const Operand x = bench.Random(1, 4);
    const auto ranks = device->Connect(*context.communicator, context.timeout);
    ranks->Await(ranks->AllReduce(x));
    // Queued work runs once it is waited for. If both ranks waited before the sum, both uploads
    // would come first even with nothing to order them. So rank 0 has the sum before rank 1 waits.
    if (rank == 0) bench.Fetch(x);
    context.communicator->Broadcast("fetched", 0, context.timeout);
    if (rank == 1) bench.Fetch(x);
    records[rank] = bench.record();

    // Work that the caller queued earlier must not overwrite what a load writes.
    std::string bytes = testing::Random(1).Bytes(3000);
    StateDict state;
    state.Add(Whole("w", {3000}), DType::kU8, bytes.data());
    Save(testing::StateOnDevice(*device, state).dict, directory.path(), context);
    bytes.assign(3000, 0);
    testing::StateOnDevice loaded(*device, state);
    Load(loaded.dict, directory.path(), context);
    loaded.CopyBack();
    records[rank] += bytes;
  });
  return error ? "an error" : !notes.empty() ? "a note" : records[0] + records[1];
}

TEST_F(EmulatorWaitsTest, LeavingOutAnyOneChangesTheOutcome) {
  const std::string sound = Outcome();
  ASSERT_GT(sound.size(), 6000) << sound;
  Emulator()->Set({.is_reversed = true});
  ASSERT_TRUE(Outcome() == sound);

  const std::vector<std::string> waits = Emulator()->Waits();
  EXPECT_GE(waits.size(), 10);
  for (const std::string& wait : waits) {
    bool is_noticed = false;
    for (const bool is_reversed : {false, true}) {
      Emulator()->Set({.is_reversed = is_reversed, .skipped_wait = wait});
      is_noticed = is_noticed || Outcome() != sound;
    }
    EXPECT_TRUE(is_noticed) << wait;
  }
}

}  // namespace
}  // namespace shardkeep::train
