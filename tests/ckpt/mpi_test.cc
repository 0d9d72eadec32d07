// These tests run under mpirun with four ranks. Every rank makes the same random choices.
#include <thread>

#include <fmt/core.h>

#include "ckpt/dist/mpi_communicator.h"
#include "ckpt/dist/peer_channel.h"
#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"

namespace shardkeep::testing {
namespace {

class MpiTest : public ::testing::Test {
 protected:
  void TearDown() override { MPI_Barrier(MPI_COMM_WORLD); }

  // Runs `body` on the first `count` ranks.
  void OnFirst(int count, const std::function<void(const Context&)>& body) {
    MPI_Comm part = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, rank < count ? 0 : MPI_UNDEFINED, rank, &part);
    if (part != MPI_COMM_NULL) {
      body({.communicator = MakeMpiCommunicator(part).get(), .file_system = &fs});
      MPI_Comm_free(&part);
    }
    world->Broadcast("", 0, kPatience);
  }

  static Error Caught(const std::function<void()>& body) {
    try {
      body();
    } catch (const Error& error) {
      return error;
    }
    return {ErrorKind::kCancelled, "no error"};
  }

  static constexpr Timeout kPatience = std::chrono::minutes(1);

  std::unique_ptr<Communicator> world = MakeMpiCommunicator(MPI_COMM_WORLD);
  int rank = world->rank();
  TempDir dir;
  std::string path = world->Broadcast(dir / "checkpoint", 0, kPatience);
  HookedFileSystem fs;
};

TEST_F(MpiTest, AnyCutLoadsInAnyOther) {
  for (int seed = 0; seed < 25; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    Random random(seed);
    std::vector<TestTensor> tensors;
    tensors.reserve(4);
    for (int i = 0; i < 4; ++i)
      tensors.push_back(RandomTensor(random, fmt::format("t{}", i), 20'000));
    const int savers = static_cast<int>(random.Between(1, world->size()));
    const int loaders = static_cast<int>(random.Between(1, world->size()));
    const std::vector<TestState> saved = Distribute(random, tensors, savers, true);
    std::vector<TestState> loaded = Distribute(random, tensors, loaders, false);
    OnFirst(savers, [&](const Context& context) {
      Save(saved[rank].dict, path, context, {.overwrite = true});
    });
    OnFirst(loaders, [&](const Context& context) {
      Load(loaded[rank].dict, path, context);
      EXPECT_TRUE(loaded[rank].IsAsExpected());
      EXPECT_TRUE(Verify(path, context).ok());
    });
  }
}

TEST_F(MpiTest, OneRanksReplicaThatDiffersIsAnErrorOnAll) {
  StateDict state;
  state.Add(Whole("norm", {4}), DType::kU8, rank == 2 ? "abXd" : "abcd");
  EXPECT_TRUE(Says(Caught([&] { Save(state, path, {.communicator = world.get()}); }),
                   ErrorKind::kInvalidArgument,
                   {"'norm'", "[0:4]", "ranks 0, 1 and 3 and rank 2"}));
}

TEST_F(MpiTest, OneRanksFailureIsAnErrorOnAll) {
  fs.hook = [&](std::string_view call, const std::string&) {
    if (rank == 3 && call == "write") throw Error(ErrorKind::kNoSpace, "full");
  };
  StateDict state;
  state.Add(EvenSplit(Whole("w", {4}), 0, 4, rank), DType::kU8, "x");
  EXPECT_TRUE(
      Says(Caught([&] { Save(state, path, {.communicator = world.get(), .file_system = &fs}); }),
           ErrorKind::kNoSpace, {"rank 3: full"}));
}

TEST_F(MpiTest, SplitOrdersByKeyAndOutlivesItsParent) {
  const std::unique_ptr<Communicator> half =
      MakeMpiCommunicator(MPI_COMM_WORLD)->Split(rank % 2, -rank, kPatience);
  EXPECT_EQ(half->size(), 2);
  EXPECT_EQ(half->Broadcast(std::to_string(rank), 0, kPatience), std::to_string(2 + rank % 2));
}

TEST_F(MpiTest, DuplicateAndChannelNeedThreadSupport) {
  EXPECT_TRUE(Says(Caught([&] { world->Duplicate(kPatience); }), ErrorKind::kUnsupported,
                   {"MPI_THREAD_MULTIPLE"}));
  EXPECT_TRUE(Says(Caught([&] { world->OpenChannel(kPatience); }), ErrorKind::kUnsupported,
                   {"MPI_THREAD_MULTIPLE"}));
}

TEST_F(MpiTest, WaitForAnAbsentRankTimesOut) {
  const std::unique_ptr<Communicator> doomed = MakeMpiCommunicator(MPI_COMM_WORLD);
  if (rank != 1) {
    EXPECT_TRUE(Says(
        Caught([&] { Save({}, path, {.communicator = doomed.get(), .timeout = Timeout(100)}); }),
        ErrorKind::kTimeout, {"waited 0.1 s"}));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace shardkeep::testing

int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  MPI_Init(&argc, &argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
