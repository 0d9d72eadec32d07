// The crash tests prove nothing unless their file system loses what it should.
#include "tests/support/faulty_file_system.h"

#include "ckpt/io/file_util.h"
#include "tests/support/matchers.h"
#include "tests/support/power_cut.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsSupersetOf;
using ::testing::UnorderedElementsAre;

class FaultyFileSystemTest : public ::testing::Test {
 protected:
  // Returns the files of the root directory, each as "name=bytes ", with "_" for a zero byte.
  static std::string Files(const MemoryDisk& state) {
    std::string text;
    for (const auto& [name, inode] : state.node(MemoryDisk::kRoot).entries) {
      text += name + "=" + *state.node(inode).contents.bytes + " ";
    }
    std::ranges::replace(text, '\0', '_');
    return text;
  }

  std::set<std::string> PowerCuts() const {
    std::set<std::string> outcomes;
    ForEachPowerCut(disk.Snapshot(), [&](const MemoryDisk& each) { outcomes.insert(Files(each)); });
    return outcomes;
  }

  void FailAt(std::string_view name, Fault fault) {
    fs.hook = [=](const Call& call) { return call.name == name ? fault : Fault::kNone; };
  }

  void Put(const std::string& path, std::string_view bytes) { WriteFile(fs, path, AsBytes(bytes)); }

  SharedDisk disk;
  FaultyFileSystem fs{disk};
};

TEST_F(FaultyFileSystemTest, BytesAndNamesEachNeedTheirOwnSync) {
  const auto file = fs.Create("/a", WriteMode::kBuffered);
  file->Write(0, AsBytes("abcd"));
  EXPECT_THAT(PowerCuts(), UnorderedElementsAre("", "a= ", "a=____ ", "a=ab__ ", "a=abcd "));
  file->Sync();
  EXPECT_THAT(PowerCuts(), UnorderedElementsAre("", "a=abcd "));
  fs.SyncDirectory("/");
  EXPECT_THAT(PowerCuts(), ElementsAre("a=abcd "));
}

TEST_F(FaultyFileSystemTest, SyncOfADirectoryDoesNotSyncItsOwnName) {
  fs.CreateDirectories("/d");
  fs.SyncDirectory("/d");
  EXPECT_EQ(Files(OnlySynced(disk.Snapshot())), "");
}

TEST_F(FaultyFileSystemTest, RenamesAreAtomicButOtherNamesAreNotOrdered) {
  for (const char* name : {"a", "b", "c"}) Put(name, name);
  fs.SyncDirectory("/");
  fs.Rename("/a", "/b", RenameMode::kExchange);
  fs.Remove("/c");
  EXPECT_THAT(PowerCuts(),
              UnorderedElementsAre("a=a b=b c=c ", "a=b b=a c=c ", "a=a b=b ", "a=b b=a "));
}

TEST_F(FaultyFileSystemTest, OfManyChangesEachIsKeptAloneAndDroppedAlone) {
  for (const char* name : {"a", "b", "c", "d", "e", "f"}) Put(name, "");
  EXPECT_THAT(PowerCuts(), IsSupersetOf({"", "d= ", "a= b= d= e= f= ", "a= b= c= d= e= f= "}));
}

TEST_F(FaultyFileSystemTest, FaultsHaveTheEffectsThatTheyName) {
  FailAt("write", Fault::kShortWrite);
  EXPECT_EQ(ErrorOf([&] { Put("/a", "abcd"); }).kind(), ErrorKind::kIo);
  FailAt("rename", Fault::kLostReply);
  EXPECT_THROW(fs.Rename("/a", "/b", RenameMode::kReplace), Error);
  FailAt("remove", Fault::kError);
  EXPECT_THROW(fs.Remove("/b"), Error);
  EXPECT_EQ(ReadFile(fs, "/b", kKiB), "ab");
  FailAt("list", Fault::kKill);
  EXPECT_THROW(fs.List("/"), Error);
  EXPECT_THROW(fs.Stat("/b"), Error);
}

TEST_F(FaultyFileSystemTest, FillsUpUntilAFileIsRemoved) {
  MemoryDisk small;
  small.capacity_bytes = 5;
  SharedDisk shared(small);
  FaultyFileSystem view(shared);
  WriteFile(view, "/a", AsBytes("abc"));
  EXPECT_TRUE(Says(ErrorOf([&] { WriteFile(view, "/b", AsBytes("def")); }), ErrorKind::kNoSpace,
                   {"/b", "disk is full"}));
  EXPECT_EQ(Files(shared.Snapshot()), "a=abc b=de ");
  view.Remove("/a");
  WriteFile(view, "/c", AsBytes("ghi"));
}

TEST_F(FaultyFileSystemTest, ViewShowsItsOwnChangesAtOnceAndOthersLate) {
  Put("/a", "");
  FaultyFileSystem late(disk, 3);
  fs.Rename("/a", "/b", RenameMode::kReplace);
  late.CreateDirectories("/own");
  EXPECT_THAT(late.List("/"), ElementsAre("a", "own"));
  EXPECT_FALSE(late.Stat("/b"));
  EXPECT_THAT(late.List("/"), ElementsAre("b", "own"));
}

}  // namespace
}  // namespace shardkeep::testing
