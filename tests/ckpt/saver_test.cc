#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <barrier>
#include <thread>

#include <fmt/core.h>

#include "ckpt/native/state_plan.h"
#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/gate.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using namespace std::chrono_literals;

// A tensor "w" with one byte on each rank.
struct Tiny {
  Tiny(const Context& context, char value) : byte(value) {
    state.Add(EvenSplit(Whole("w", {context.group().size()}), 0, context.group().size(),
                        context.group().rank()),
              DType::kU8, &byte);
  }

  char byte;
  StateDict state;
};

class SaverTest : public ::testing::Test {
 protected:
  std::string Stored(const std::string& name = "w") const {
    return ReadWhole(*OpenCheckpoint(path), name);
  }

  void HoldAt(std::string_view held_call) {
    fs.hook = [this, held_call](std::string_view call, const std::string&) {
      if (call == held_call) gate.Pass();
    };
  }

  // Runs `action` at each write to the shard of `rank`, which has that rank's number.
  void OnWrite(int rank, const std::function<void()>& action) {
    fs.hook = [rank, action](std::string_view call, const std::string& file) {
      if (call == "write" && file.ends_with(fmt::format("-{:05}.h5", rank))) action();
    };
  }

  void FailWrites(int rank) {
    OnWrite(rank, [] { throw Error(ErrorKind::kIo, "the disk broke."); });
  }

  TempDir dir;
  std::string path = dir / "checkpoint";
  HookedFileSystem fs;
  Gate gate;
  Context base{.file_system = &fs};
};

TEST_F(SaverTest, MemoryThatIsASnapshotAlreadyIsNotCopied) {
  std::string bytes = "aabb";
  StateDict state;
  state.Add(Whole("copied", {2}), DType::kU8, bytes.data());
  state.Add(Whole("w", {2}), DType::kU8, &bytes[2], {.is_snapshot = true});
  // The saver calls this function after it has taken the snapshot and before it writes.
  const auto change = [&](const Group&) {
    std::ranges::fill(bytes, 'c');
    return Attributes{{"key", "value"}};
  };
  Saver(base).SaveAsync(state, path, {.metadata = change}).Wait();
  EXPECT_EQ(Stored("copied"), "aa");
  EXPECT_EQ(Stored("w"), "cc");
  EXPECT_EQ(OpenCheckpoint(path)->contents().metadata.at("key"), "value");
}

TEST_F(SaverTest, AnySequenceOfStatesIsSavedAsItWasAtTheCall) {
  constexpr int kRanks = 3;
  std::barrier together(kRanks);
  const auto job = [&](const Context& context, int rank) {
    Saver saver(context);
    for (int round = 0; round < 90; ++round) {
      // The cuts stay for three rounds, while the values and the memory change in each.
      Random cuts(round / 3);
      Random values(round);
      std::vector<TestTensor> tensors;
      for (int64_t i = cuts.Between(0, 4); i > 0; --i) {
        tensors.push_back(RandomTensor(cuts, fmt::format("t{}", i), cuts.OneIn(8) ? 50'000 : 300));
        tensors.back().bytes = values.Bytes(std::ssize(tensors.back().bytes));
      }
      std::vector<TestState> states = Distribute(cuts, tensors, kRanks, true);
      states[rank].dict.SetObject("round", round);
      const int64_t way = values.Between(0, 3);
      SaveHandle handle;
      if (way == 0) {
        saver.Save(states[rank].dict, path, {.overwrite = true});
      } else {
        const auto is_early = [&](const std::string& name) { return way == 3 && name < "t3"; };
        handle = saver.SaveAsync(
            states[rank].dict, path,
            {.overwrite = true, .background_copy = way > 1, .copy_at_once = is_early});
      }
      states[rank].dict = {};
      handle.WaitUntilCopied();
      states.clear();
      handle.Wait();
      const SourcePtr source = OpenCheckpoint(path);
      EXPECT_EQ(source->ReadObject("round"), Value(round));
      EXPECT_EQ(source->tensors().size(), tensors.size()) << round;
      for (const TestTensor& tensor : tensors) {
        EXPECT_EQ(ReadWhole(*source, tensor.name), tensor.bytes) << round;
      }
      together.arrive_and_wait();
    }
  };
  RunRanks(kRanks, job, base);
}

TEST_F(SaverTest, LargeAndStridedTensorsGoThroughTheSnapshot) {
  Random random(1);
  const std::vector tensors = {MakeTensor(random, "long_rows", DType::kF32, {301, 9001}),
                               MakeTensor(random, "odd", DType::kU8, {5'000'003})};
  StateDict state;
  for (const int64_t half : {0, 1}) {
    const Sharding columns = EvenSplit(Whole("long_rows", tensors[0].shape), 1, 2, half);
    state.Add(columns, DType::kF32, &tensors[0].bytes[half * 4 * 4501], {.strides = {9001, 1}});
  }
  state.Add(Whole("odd", tensors[1].shape), DType::kU8, tensors[1].bytes.data());
  Saver saver(base);
  saver.SaveAsync(state, path).Wait();
  for (const TestTensor& tensor : tensors) EXPECT_TRUE(Stored(tensor.name) == tensor.bytes);
}

TEST_F(SaverTest, TrainingCannotChangeASaveInFlight) {
  HoldAt("mkdir");
  std::barrier changed(2, [&]() noexcept { gate.Open(); });
  const auto job = [&](const Context& context, int rank) {
    Tiny tiny(context, static_cast<char>('a' + rank));
    char replica = 'r';
    tiny.state.Add(Whole("replica", {1}), DType::kU8, &replica);
    tiny.state.SetObject("step", 10);
    Saver saver(context);
    const SaveHandle handle = saver.SaveAsync(tiny.state, path, {.background_copy = rank == 1});
    tiny.state.SetObject("step", 13);
    handle.WaitUntilCopied();
    tiny.byte = replica = static_cast<char>('X' + rank);
    EXPECT_FALSE(handle.IsDone());
    changed.arrive_and_wait();
  };
  RunRanks(2, job, base);
  EXPECT_EQ(Stored(), "ab");
  EXPECT_EQ(Stored("replica"), "r");
  EXPECT_EQ(OpenCheckpoint(path)->ReadObject("step"), Value(10));
}

TEST_F(SaverTest, BackgroundCopyWaitsForNoRankButTakesEarlyTensorsAtOnce) {
  const auto job = [&](const Context& context, int rank) {
    Tiny tiny(context, 'a');
    char statistic = 's';
    if (rank == 0) tiny.state.Add(Whole("running_mean", {1}), DType::kU8, &statistic);
    Saver saver(context);
    saver.Prepare(tiny.state);
    // No copy can start in the background before rank 1 has joined the save.
    if (rank == 1) gate.Pass();
    const SaveHandle handle = saver.SaveAsync(
        tiny.state, path, {.background_copy = true, .copy_at_once = [](const std::string& name) {
                             return name != "w";
                           }});
    statistic = 'X';
    gate.Open();
  };
  RunRanks(2, job, base);
  EXPECT_EQ(Stored("running_mean"), "s");
}

TEST_F(SaverTest, TensorAddedDuringABackgroundCopyIsOnlyInTheNextSave) {
  const auto job = [&](const Context& context, int rank) {
    Tiny tiny(context, 'a');
    Saver saver(context);
    saver.Prepare(tiny.state);
    // No copy can start in the background before rank 1 has joined the save.
    if (rank == 1) gate.Pass();
    const SaveHandle handle = saver.SaveAsync(tiny.state, dir / "first", {.background_copy = true});
    if (rank == 0) tiny.state.Add(Whole("added", {1}), DType::kU8, &tiny.byte);
    gate.Open();
    saver.Save(tiny.state, path);
  };
  RunRanks(2, job, base);
  EXPECT_EQ(OpenCheckpoint(dir / "first")->tensors().size(), 1);
  EXPECT_EQ(Stored("added"), "a");
}

TEST_F(SaverTest, ThousandsOfSmallTensorsSpanSeveralSegments) {
  constexpr int kTensors = 4000;
  constexpr int64_t kBytes = 301;
  std::string bytes(kTensors * kBytes, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i % 251);
  StateDict state;
  for (int i = 0; i < kTensors; ++i) {
    state.Add(Whole(std::to_string(i), {kBytes}), DType::kU8, &bytes[i * kBytes]);
  }
  Saver().SaveAsync(state, path, {.background_copy = true}).Wait();
  EXPECT_TRUE(Verify(path).ok());
  const std::string saved = bytes;
  std::ranges::fill(bytes, '\0');
  Load(state, path);
  EXPECT_TRUE(bytes == saved);
}

TEST_F(SaverTest, TensorThatChangesBeforeItsBackgroundCopyFailsTheSave) {
  const auto job = [&](const Context& context, int rank) {
    std::vector<float> weights(1000, 1);
    StateDict state;
    state.Add(EvenSplit(Whole("weights", {2000}), 0, 2, rank), DType::kF32, weights.data());
    Saver saver(context);
    saver.Prepare(state);
    // No copy can start in the background before rank 1 has joined the save.
    if (rank == 1) gate.Pass();
    const SaveHandle handle = saver.SaveAsync(state, path, {.background_copy = true});
    if (rank == 0) std::ranges::fill(weights, 2);
    gate.Open();
    handle.Wait();
  };
  EXPECT_TRUE(Says(RanksError(2, job, base), ErrorKind::kInvalidArgument,
                   {"'weights' was changed before its background copy"}));
  EXPECT_EQ(ErrorOf([&] { OpenCheckpoint(path); }).kind(), ErrorKind::kNotFound);
}

TEST_F(SaverTest, ExceptionDoesNotTakeTheTensorsFromUnderABackgroundCopy) {
  const auto job = [&](const Context& context, int rank) {
    Saver saver(context);
    Tiny tiny(context, 'a');
    saver.Prepare(tiny.state);
    // Rank 0 cannot copy before rank 1 has joined the save.
    if (rank == 1) std::this_thread::sleep_for(50ms);
    ErrorOf([&] {
      const SaveHandle handle = saver.SaveAsync(tiny.state, path, {.background_copy = true});
      throw Error(ErrorKind::kCancelled, "the data ran out.");
    });
    tiny.byte = 'X';
  };
  RunRanks(2, job, base);
  EXPECT_EQ(Stored(), "aa");
}

TEST_F(SaverTest, CommitNeedsNoCallAndLeavesTheCallersCommunicatorFree) {
  const auto job = [&](const Context& context, int) {
    const Tiny tiny(context, 'a');
    Saver saver(context);
    saver.SaveAsync(tiny.state, path);
    for (uint64_t all_see_it = 0; all_see_it == 0;) {
      all_see_it = LocalFileSystem().Stat(path + "/manifest") ? 1 : 0;
      context.group().AllReduce({&all_see_it, 1}, Reduction::kMin);
      ASSERT_LE(all_see_it, 1);
    }
  };
  RunRanks(3, job, base);
  EXPECT_EQ(Stored(), "aaa");
}

TEST_F(SaverTest, NextSaveWaitsForTheOneInFlight) {
  HoldAt("rename");
  Tiny tiny(base, 'a');
  Saver saver(base);
  const SaveHandle first = saver.SaveAsync(tiny.state, path);
  const std::jthread opener([&] {
    gate.AwaitArrival();
    EXPECT_FALSE(first.IsDone(20ms));
    gate.Open();
  });
  tiny.byte = 'b';
  saver.SaveAsync(tiny.state, dir / "second");
  EXPECT_TRUE(first.IsDone());
  EXPECT_EQ(Stored(), "a");
}

TEST_F(SaverTest, PlanAndSkeletonLastUntilSomeRanksDescriptionChanges) {
  const std::vector<std::function<void(StateDict&, char*)>> changes = {
      [](StateDict& s, char* m) { s.Add(Whole("y", {2, 2}), DType::kU8, m); },
      [](StateDict& s, char* m) { s.Add(Whole("x", {4, 1}), DType::kU8, m); },
      [](StateDict& s, char* m) { s.Add(Whole("x", {2, 2}), DType::kI8, m); },
      [](StateDict& s, char* m) {
        s.Add(Whole("x", {2, 2}), DType::kU8, m, {.attributes = {{"a", "b"}}});
      },
      [](StateDict& s, char* m) { s.Add(Whole("x", {2, 2}), DType::kU8, m, {.per_rank = true}); },
      [](StateDict& s, char* m) {
        s.Add(Whole("x", {2, 2}), DType::kU8, m, {.replicas = Replicas::kTakeFirst});
      },
      [](StateDict& s, char* m) {
        for (const int i : {0, 1}) s.Add(EvenSplit(Whole("x", {2, 2}), 0, 2, i), DType::kU8, m);
      },
      [](StateDict& s, char* m) {
        s.Add(Whole("x", {2, 2}), DType::kU8, m);
        s.AddAlias("tied", "x");
      }};
  RunRanks(2, [&](const Context& context, int rank) {
    std::string memory(8, 'm');
    std::unique_ptr<StatePlan> plan;
    const auto skeleton_for = [&](const std::function<void(StateDict&)>& describe) {
      Tiny tiny(context, 'a');
      if (rank == 1) describe(tiny.state);
      StatePlan::Update(plan, tiny.state, context.group());
      return plan->Shards().at(0).skeleton;
    };
    for (const auto& change : changes) {
      const auto first = skeleton_for(
          [&](StateDict& state) { state.Add(Whole("x", {2, 2}), DType::kU8, memory.data()); });
      const auto second = skeleton_for([&](StateDict& state) {
        state.Add(Transposed(Whole("x", {2, 2})), DType::kU8, &memory[4]);
        state.SetObject("new", 1);
      });
      EXPECT_EQ(first, second);
      EXPECT_NE(skeleton_for([&](StateDict& state) { change(state, memory.data()); }), first);
    }
  });
}

TEST(SnapshotTest, MemoryIsReusedAndKeptFromChildren) {
  const std::string bytes(32 * kMiB, 'x');
  const Piece piece = DensePiece(WholeBox({std::ssize(bytes)}), const_cast<char*>(bytes.data()));
  const TypedPiece typed{DType::kU8, &piece};
  Snapshot snapshot;
  snapshot.Take({&typed, 1}, 1);
  const void* place = snapshot.Copies({&typed, 1}).at(0).data;
  snapshot.Reserve({&typed, 1}, 1);
  // A child that does not inherit the snapshot's pages cannot make them copy-on-write.
  const pid_t child = fork();
  if (child == 0) {
    unsigned char resident = 0;
    _exit(mincore(const_cast<void*>(place), 1, &resident) == 0 ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  snapshot.Take({&typed, 1}, 1);
  EXPECT_EQ(snapshot.Copies({&typed, 1}).at(0).data, place);
  EXPECT_EQ(std::memcmp(place, bytes.data(), bytes.size()), 0);
}

TEST_F(SaverTest, OneRanksFailureReachesAllAndCommitsNothing) {
  FailWrites(2);
  const auto job = [&](const Context& context, int) {
    const Tiny tiny(context, 'a');
    Saver saver(context);
    const SaveHandle handle = saver.SaveAsync(tiny.state, path);
    handle.WaitUntilCopied();
    handle.Wait();
  };
  EXPECT_TRUE(Says(RanksError(4, job, base), ErrorKind::kIo, {"rank 2: the disk broke."}));
  EXPECT_THAT(NamesIn(dir.path()), ElementsAre());
}

TEST_F(SaverTest, RankThatHangsTimesTheOthersOut) {
  OnWrite(2, [&] { gate.Pass(); });
  base.timeout = 1s;
  std::barrier others(3, [&]() noexcept { gate.Open(); });
  const auto job = [&](const Context& context, int rank) {
    const Tiny tiny(context, 'a');
    Saver saver(context);
    const SaveHandle handle = saver.SaveAsync(tiny.state, path);
    EXPECT_EQ(ErrorOf([&] { handle.Wait(); }).kind(), ErrorKind::kTimeout);
    if (rank != 2) others.arrive_and_wait();
  };
  RunRanks(4, job, base);
  EXPECT_FALSE(LocalFileSystem().Stat(path + "/manifest"));
}

TEST_F(SaverTest, WrongDescriptionThrowsAtOnceAndTheSaverGoesOn) {
  const auto job = [&](const Context& context, int rank) {
    const Tiny tiny(context, 'a');
    StateDict gap;
    gap.Add(Narrow(Whole("w", {3}), 0, rank, rank + 1), DType::kU8, &tiny.byte);
    Saver saver(context);
    EXPECT_TRUE(Says(ErrorOf([&] { saver.SaveAsync(gap, path); }), ErrorKind::kInvalidArgument,
                     {"'w'", "gap"}));
    const SaveHandle handle = saver.SaveAsync(gap, path, {.background_copy = true});
    handle.WaitUntilCopied();
    EXPECT_TRUE(Says(ErrorOf([&] { handle.Wait(); }), ErrorKind::kInvalidArgument, {"gap"}));
    saver.SaveAsync(tiny.state, path);
  };
  RunRanks(2, job, base);
  EXPECT_EQ(Stored(), "aa");
}

TEST_F(SaverTest, ReplicasThatDifferAtTheCallFailTheSave) {
  const auto job = [&](const Context& context, int rank) {
    char replica = static_cast<char>('a' + rank);
    StateDict state;
    state.Add(Whole("replica", {1}), DType::kU8, &replica);
    Saver saver(context);
    const SaveHandle handle = saver.SaveAsync(state, path);
    replica = 'a';
    handle.Wait();
  };
  EXPECT_TRUE(
      Says(RanksError(2, job, base), ErrorKind::kInvalidArgument, {"replicas that differ"}));
}

TEST_F(SaverTest, CallbacksThatThrowOnOneRankFailAll) {
  const auto job = [&](const Context& context, int rank) {
    const Tiny tiny(context, 'a');
    const auto fail = [&] {
      if (rank == 1) throw std::runtime_error("no.");
      return false;
    };
    Saver saver(context);
    saver.Prepare(tiny.state);
    for (const AsyncSaveOptions& options :
         {AsyncSaveOptions{.background_copy = true, .copy_at_once = [&](auto&) { return fail(); }},
          AsyncSaveOptions{.after_commit = fail}}) {
      const Error error = ErrorOf([&] { saver.SaveAsync(tiny.state, path, options).Wait(); });
      EXPECT_TRUE(Says(error, ErrorKind::kIo, {"rank 1: no."}));
      EXPECT_EQ(std::string_view(error.what()).ends_with("is saved."), !options.background_copy);
    }
  };
  RunRanks(2, job, base);
  EXPECT_EQ(Stored(), "aa");
}

TEST_F(SaverTest, ErrorThatSomeRankDidNotCollectIsRaisedOnAllByTheNextSave) {
  FailWrites(1);
  const auto job = [&](const Context& context, int rank) {
    const Tiny tiny(context, 'a');
    Saver saver(context);
    const SaveHandle handle = saver.SaveAsync(tiny.state, path);
    if (rank == 0) ErrorOf([&] { handle.Wait(); });
    EXPECT_TRUE(Says(ErrorOf([&] { saver.Save({}, dir / "next"); }), ErrorKind::kIo,
                     {"the asynchronous save to " + path + " failed", "the disk broke."}));
    EXPECT_THAT(NamesIn(dir.path()), ElementsAre());
    saver.Save({}, dir / "next");
  };
  RunRanks(2, job, base);
}

TEST_F(SaverTest, ErrorThatNobodyCollectedIsRaisedAtShutdown) {
  FailWrites(0);
  std::vector<std::string> notes;
  base.on_note = [&](const std::string& note) { notes.push_back(note); };
  const Tiny tiny(base, 'a');
  EXPECT_TRUE(Says(ErrorOf([&] { Saver(base).SaveAsync(tiny.state, path); }), ErrorKind::kIo,
                   {path, "the disk broke."}));
  EXPECT_THAT(notes, ElementsAre());

  const Error first = ErrorOf([&] {
    Saver saver(base);
    saver.SaveAsync(tiny.state, path);
    throw Error(ErrorKind::kCancelled, "training failed.");
  });
  EXPECT_EQ(first.kind(), ErrorKind::kCancelled);
  EXPECT_THAT(notes, ElementsAre(HasSubstr("the disk broke.")));
}

}  // namespace
}  // namespace shardkeep::testing
