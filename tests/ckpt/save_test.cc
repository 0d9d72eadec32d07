#include <numeric>

#include <fmt/core.h>

#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using ::testing::ElementsAre;

class SaveTest : public ::testing::Test {
 protected:
  void ExpectRoundTrip(Random& random, const std::vector<TestTensor>& tensors) {
    const int savers = static_cast<int>(random.Between(1, 5));
    const int loaders = static_cast<int>(random.Between(1, 5));
    fs.looks_cold = random.OneIn(2);
    const std::vector<TestState> saved = Distribute(random, tensors, savers, true);
    RunRanks(
        savers,
        [&](const Context& context, int rank) {
          Save(saved[rank].dict, path, context, {.overwrite = true});
        },
        base);

    std::vector<TestState> loaded = Distribute(random, tensors, loaders, false);
    RunRanks(
        loaders,
        [&](const Context& context, int rank) {
          Load(loaded[rank].dict, path, context);
          EXPECT_TRUE(loaded[rank].IsAsExpected()) << "rank " << rank;
          EXPECT_TRUE(Verify(path, context).ok());
        },
        base);
    const SourcePtr source = OpenCheckpoint(path);
    for (const TestTensor& tensor : tensors) {
      EXPECT_EQ(source->tensors()[source->TensorIndex(tensor.name)].digest, PlainCrc(tensor.bytes));
    }
  }

  // Returns the error of a save to which each rank adds its part with `describe`. The save must
  // fail, and leave nothing behind.
  Error FailedSave(int ranks,
                   const std::function<void(StateDict&, int rank, float* memory)>& describe) {
    Error error = RanksError(
        ranks,
        [&](const Context& context, int rank) {
          std::vector<float> memory(1000, 1);
          StateDict state;
          describe(state, rank, memory.data());
          Save(state, path, context);
        },
        base);
    EXPECT_THAT(NamesIn(dir.path()), ElementsAre());
    return error;
  }

  TempDir dir;
  std::string path = dir / "checkpoint";
  HookedFileSystem fs;
  Context base{.file_system = &fs};
};

TEST_F(SaveTest, AnyCutLoadsInAnyOther) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Random random(seed);
    std::vector<TestTensor> tensors;
    for (int64_t i = random.Between(0, 6); i > 0; --i) {
      tensors.push_back(
          RandomTensor(random, fmt::format("t{}", i), random.OneIn(5) ? 100'000 : 500));
    }
    ExpectRoundTrip(random, tensors);
  }
}

TEST_F(SaveTest, AnyCutLoadsAcrossBufferBoundaries) {
  const std::vector<Dims> shapes = {
      {1'500'001}, {1201, 1303}, {37, 40'009}, {200'003, 7}, {5, 301, 1001}};
  for (int seed = 0; seed < 10 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Random random(seed);
    ExpectRoundTrip(random, {MakeTensor(random, "a", DType::kU8, {1001}),
                             MakeTensor(random, "b", DType::kF64, shapes[seed % shapes.size()]),
                             MakeTensor(random, "c", DType::kBF16, {33, 1001})});
  }
}

TEST_F(SaveTest, PackedRowsThatAreNotWholeBytesAreCutBetweenBytes) {
  const std::string bytes = Random(1).Bytes(9);
  RunRanks(
      3,
      [&](const Context& context, int rank) {
        StateDict state;
        state.Add(EvenSplit(Whole("packed", {6, 3}), 0, 3, rank), DType::kF4,
                  &bytes[size_t{3} * rank]);
        Save(state, path, context);
      },
      base);
  EXPECT_EQ(ReadWhole(*OpenCheckpoint(path), "packed"), bytes);
  EXPECT_EQ(OpenCheckpoint(path)->tensors()[0].digest, PlainCrc(bytes));
}

TEST_F(SaveTest, AnyPlantedFlawIsTheSameErrorOnAllRanks) {
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Random random(seed);
    TestTensor tensor = RandomTensor(random, "victim", 500);
    const std::vector<std::vector<Box>> groups = RandomCut(random, tensor);
    if (groups.size() < 2) continue;
    const Box& first = groups[0][0];
    std::vector<TestState> states(3);
    for (size_t i = seed % 3 == 0 ? 1 : 0; i < groups.size(); ++i)
      states[i % 2].Add(random, tensor, groups[i], true);
    if (seed % 3 == 1) states[2].Add(random, tensor, {WholeBox(tensor.shape)}, true);
    if (seed % 3 == 2) {
      tensor.bytes[ByteCount(tensor.dtype, FlatIndex(WholeBox(tensor.shape), first.offset))] ^= 1;
      states[2].Add(random, tensor, {first}, true);
    }
    const Error error =
        FailedSave(3, [&](StateDict& state, int rank, float*) { state = states[rank].dict; });
    const std::array<std::string, 3> expected = {"gap", "on rank 2",
                                                 FormatBox(first) + ", between rank 0 and rank 2"};
    EXPECT_TRUE(Says(error, ErrorKind::kInvalidArgument, {"'victim'", expected[seed % 3]}));
  }
}

TEST_F(SaveTest, SlicesLabelledAsReplicasNameTheGap) {
  const Error error = FailedSave(2, [](StateDict& state, int, float* memory) {
    state.Add(EvenSplit(Whole("expert", {8, 4}), 0, 2, 0), DType::kF32, memory);
  });
  EXPECT_TRUE(Says(error, ErrorKind::kInvalidArgument,
                   {"'expert'", "no rank holds [4:8, 0:4]", "[0:4, 0:4] on ranks 0 and 1"}));
}

TEST_F(SaveTest, ReplicasThatDifferInOppositeWaysDoNotCancel) {
  const Error error = FailedSave(3, [](StateDict& state, int rank, float* memory) {
    if (rank > 0) memory[5] = 2;
    state.Add(Whole("norm", {8}), DType::kF32, memory);
  });
  EXPECT_TRUE(
      Says(error, ErrorKind::kInvalidArgument, {"'norm'", "[0:8]", "rank 0 and ranks 1 and 2"}));
}

TEST_F(SaveTest, RanksMustAgreeOnTensorsAndObjects) {
  constexpr ErrorKind kKind = ErrorKind::kInvalidArgument;
  EXPECT_TRUE(Says(
      FailedSave(2, [](StateDict& state, int rank,
                       float* memory) { state.Add(Whole("w", {4 + rank}), DType::kF32, memory); }),
      kKind, {"'w'", "F32 [4] on rank 0", "F32 [5] on rank 1"}));
  EXPECT_TRUE(Says(
      FailedSave(3, [](StateDict& state, int rank, float*) { state.SetObject("rng", rank / 2); }),
      kKind, {"'rng'", "rank 0 and rank 2", "per rank"}));
  EXPECT_TRUE(
      Says(FailedSave(2, [](StateDict& state, int, float*) { state.AddAlias("head", "nowhere"); }),
           kKind, {"'head'", "'nowhere'"}));
}

TEST_F(SaveTest, TakeFirstStoresTheLowestRanksReplica) {
  RunRanks(
      3,
      [&](const Context& context, int rank) {
        const std::vector<char> mean(4, static_cast<char>('a' + rank));
        const std::vector<char> ballast(1000, 'x');
        StateDict state;
        if (rank > 0)
          state.Add(Whole("mean", {4}), DType::kU8, mean.data(),
                    {.replicas = Replicas::kTakeFirst});
        if (rank == 1) state.Add(Whole("ballast", {1000}), DType::kU8, ballast.data());
        Save(state, path, context);
      },
      base);
  EXPECT_EQ(ReadWhole(*OpenCheckpoint(path), "mean"), "bbbb");
  EXPECT_EQ(ShardsIn(path).size(), 1);
}

TEST_F(SaveTest, ReplicasAndAliasesAreStoredOnce) {
  const std::string bytes = Random(1).Bytes(kMiB);
  RunRanks(
      4,
      [&](const Context& context, int) {
        StateDict state;
        state.Add(Whole("embedding", {kMiB}), DType::kU8, bytes.data());
        state.AddAlias("head", "embedding");
        Save(state, path, context);
      },
      base);
  ASSERT_EQ(ShardsIn(path).size(), 1);
  EXPECT_LT(Slurp(ShardsIn(path)[0]).size(), kMiB + 16 * kKiB);
  EXPECT_EQ(ReadWhole(*OpenCheckpoint(path), "head"), bytes);
}

TEST_F(SaveTest, CallersStridesDescribeTheLocalArray) {
  StateDict state;
  state.Add(Whole("strided", {2, 3}), DType::kU8, "ad.be.cf.", {.strides = {1, 3}});
  state.Add(Whole("broadcast", {2, 2}), DType::kU8, "xy", {.strides = {1, 0}});
  Save(state, path, base);
  EXPECT_EQ(ReadWhole(*OpenCheckpoint(path), "strided"), "abcdef");
  EXPECT_EQ(ReadWhole(*OpenCheckpoint(path), "broadcast"), "xxyy");
}

}  // namespace
}  // namespace shardkeep::testing
