#include <atomic>
#include <filesystem>

#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

class CommitTest : public ::testing::Test {
 protected:
  // Saves a checkpoint in which every byte and the object are `mark`, so that a mixture of two
  // saves shows. Returns the save's error, if any.
  std::optional<Error> TrySave(char mark, int ranks, FileSystem& through, bool overwrite = true) {
    return TryRanks(ranks,
                    [&](const Context& context, int rank) {
                      const std::string bytes(6, mark);
                      StateDict state;
                      state.Add(EvenSplit(Whole("w", {6}), 0, ranks, rank), DType::kU8,
                                bytes.data());
                      state.SetObject("mark", std::string(1, mark));
                      Save(state, path, context, {.overwrite = overwrite});
                    },
                    {.file_system = &through,
                     .threads = 1,
                     .timeout = timeout,
                     .on_note = [](const std::string&) {}});
  }

  Error FailedSave(char mark, int ranks, bool overwrite = true) {
    return TrySave(mark, ranks, faulty, overwrite)
        .value_or(Error(ErrorKind::kCancelled, "no error"));
  }

  // Returns the mark of the checkpoint at `path`, which must be whole and intact, or '-' if there
  // is no manifest.
  char Stored() {
    if (!std::filesystem::exists(path + "/manifest")) return '-';
    const SourcePtr source = OpenCheckpoint(path, {.file_system = &healthy});
    EXPECT_TRUE(Verify(*source).ok());
    const char mark = source->ReadObject("mark").AsString().at(0);
    EXPECT_EQ(ReadWhole(*source, "w"), std::string(6, mark));
    return mark;
  }

  // Runs `action` once, just before the first `call` on a path that contains `part`.
  void Before(const std::string& call, const std::string& part,
              const std::function<void()>& action) {
    faulty.hook = [=, done = std::make_shared<std::atomic<bool>>()](std::string_view now,
                                                                    const std::string& file) {
      if (now == call && file.find(part) != std::string::npos && !done->exchange(true)) action();
    };
  }

  TempDir dir;
  std::string path = dir / "checkpoint";
  HookedFileSystem healthy;
  HookedFileSystem faulty;
  Timeout timeout = std::chrono::minutes(1);
};

TEST_F(CommitTest, FullDiskOnOneRankIsReportedOnAllAndCostsNothing) {
  ASSERT_FALSE(TrySave('A', 2, healthy));
  const std::vector<std::string> before = NamesIn(path);
  for (const char* call : {"reserve", "write", "sync", "close"}) {
    Before(call, "00002.h5", [] { throw Error(ErrorKind::kNoSpace, "The disk is full"); });
    EXPECT_TRUE(Says(FailedSave('B', 3), ErrorKind::kNoSpace, {"rank 2", "full"})) << call;
    EXPECT_EQ(Stored(), 'A');
    EXPECT_EQ(NamesIn(path), before);
  }
}

TEST_F(CommitTest, ExistingCheckpointNeedsOverwrite) {
  ASSERT_FALSE(TrySave('A', 1, healthy));
  EXPECT_TRUE(Says(FailedSave('B', 2, false), ErrorKind::kAlreadyExists, {path, "overwrite"}));
  EXPECT_EQ(Stored(), 'A');
}

TEST_F(CommitTest, SaveDoesNotHideTheStepsOfARun) {
  std::filesystem::create_directories(path + "/step-00000010");
  EXPECT_TRUE(
      Says(ErrorOf([&] { OpenCheckpoint(path); }), ErrorKind::kNotFound, {"no save has finished"}));
  EXPECT_TRUE(Says(FailedSave('A', 2), ErrorKind::kAlreadyExists, {"run directory"}));
}

TEST_F(CommitTest, UnfinishedSaveIsNoCheckpointButALostManifestIsDamage) {
  ASSERT_FALSE(TrySave('A', 1, healthy));
  std::filesystem::remove(path + "/manifest");
  EXPECT_TRUE(Says(ErrorOf([&] { OpenCheckpoint(path); }), ErrorKind::kCorrupt, {"missing"}));
  Spill(path + "/pending-0123456789abcdef", "");
  EXPECT_TRUE(Says(ErrorOf([&] { OpenCheckpoint(path); }), ErrorKind::kNotFound, {"not finished"}));
}

TEST_F(CommitTest, ShardsThatLostTheirManifestNeedOverwrite) {
  ASSERT_FALSE(TrySave('A', 2, healthy));
  std::filesystem::rename(path + "/manifest", dir / "manifest");
  EXPECT_TRUE(
      Says(FailedSave('B', 1, false), ErrorKind::kAlreadyExists, {"without their manifest"}));
  std::filesystem::rename(dir / "manifest", path + "/manifest");
  EXPECT_EQ(Stored(), 'A');
}

TEST_F(CommitTest, OtherFilesStay) {
  std::filesystem::create_directory(path);
  const std::vector<std::string> names = {"notes.txt", "pending-tasks",
                                          "shard-0123456789abcdef-0.h5", "shard-mine.h5"};
  for (const std::string& name : names) Spill(path + "/" + name, name);
  ASSERT_FALSE(TrySave('A', 2, healthy));
  ASSERT_FALSE(TrySave('B', 2, healthy));
  for (const std::string& name : names) EXPECT_EQ(Slurp(path + "/" + name), name);
}

TEST_F(CommitTest, AnotherProgramsManifestIsNotReplaced) {
  std::filesystem::create_directory(path);
  Spill(path + "/manifest", "apples\npears\n");
  EXPECT_TRUE(Says(FailedSave('A', 1), ErrorKind::kAlreadyExists, {"not Shardkeep's"}));
  EXPECT_EQ(Slurp(path + "/manifest"), "apples\npears\n");
}

TEST_F(CommitTest, FailedSaveKeepsTheShardsOfADamagedManifest) {
  ASSERT_FALSE(TrySave('A', 2, healthy));
  FlipBit(path + "/manifest", 300);
  Before("write", "shard-", [] { throw Error(ErrorKind::kIo, "injected"); });
  EXPECT_EQ(FailedSave('B', 1).kind(), ErrorKind::kIo);
  FlipBit(path + "/manifest", 300);
  EXPECT_EQ(Stored(), 'A');
}

TEST_F(CommitTest, LaterSaveToTheSamePathStopsTheEarlierAtAnyPoint) {
  for (const auto& [call, part] :
       {std::pair("create", "shard-"), {"sync", "shard-"}, {"write", "pending-"}, {"rename", ""}}) {
    Before(call, part, [&] { ASSERT_FALSE(TrySave('B', 2, healthy)); });
    EXPECT_TRUE(Says(FailedSave('A', 1), ErrorKind::kReplaced, {"later save"})) << call;
    EXPECT_EQ(Stored(), 'B');
    EXPECT_EQ(NamesIn(path).size(), 3);
  }
}

TEST_F(CommitTest, RenameThatReportsAnErrorButHappenedIsASuccess) {
  Before("renamed", "", [] { throw Error(ErrorKind::kAlreadyExists, "the reply was lost"); });
  EXPECT_FALSE(TrySave('A', 2, faulty, false));
  EXPECT_EQ(Stored(), 'A');
}

TEST_F(CommitTest, ShardThatRankZeroCannotSeeFailsTheSave) {
  // Rank 0 looks for the shard for half of this time, while rank 1 waits.
  timeout = std::chrono::seconds(4);
  Before("close", "00001.h5", [&] { std::filesystem::remove(ShardsIn(path).back()); });
  EXPECT_TRUE(Says(FailedSave('A', 2), ErrorKind::kIo, {"00001.h5", "all ranks share"}));
  EXPECT_EQ(Stored(), '-');
}

}  // namespace
}  // namespace shardkeep::testing
