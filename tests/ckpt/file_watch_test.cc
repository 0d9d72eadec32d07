#include "ckpt/io/file_watch.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/support/files.h"
#include "tests/support/matchers.h"

namespace shardkeep::testing {
namespace {

class FileWatchTest : public ::testing::Test {
 protected:
  void Rewrite(const std::string& bytes) const {
    std::fstream(path, std::ios::in | std::ios::out | std::ios::binary) << bytes;
  }

  TempDir dir;
  std::string path = dir / "weights";
  FileSystem& fs = LocalFileSystem();
};

TEST_F(FileWatchTest, WriteRightAfterAnotherIsNoticed) {
  Spill(path, "a");
  // Without a wait, most of these pairs of writes would fall into one tick of the clock.
  for (int round = 0; round < 20; ++round) {
    FileWatch watch(fs);
    Rewrite("b");
    watch.Add(path, fs.Stat(path).value());
    Rewrite("c");
    EXPECT_THAT([&] { watch.RequireUnchanged(); },
                ::testing::Throws<Error>(IsError(ErrorKind::kReplaced, "weights")));
  }
}

TEST_F(FileWatchTest, NewLinkOrModeIsNoChange) {
  Spill(path, "a");
  FileWatch watch(fs);
  const size_t file = watch.Add(path, fs.Stat(path).value());
  fs.Link(path, dir / "backup");
  EXPECT_NO_THROW(watch.RequireUnchanged());
  std::filesystem::permissions(path, std::filesystem::perms::owner_read);
  EXPECT_FALSE(watch.Open(file)->WasWritten());
}

TEST_F(FileWatchTest, TruncatingAMappedFileGivesZerosAndNoSignal) {
  Spill(path, std::string(kMiB, 'x'));
  const std::unique_ptr<ReadableFile> file = fs.OpenForRead(path);
  std::byte last{1};
  const bool was_mapped = file->WithMapped({0, kMiB}, [&](const std::byte* data) {
    ASSERT_EQ(truncate(path.c_str(), 0), 0);
    last = *static_cast<const volatile std::byte*>(data + kMiB - 1);
  });
  if (!was_mapped) GTEST_SKIP() << "this kernel or file system does not map files safely";
  EXPECT_EQ(last, std::byte{0});
  EXPECT_TRUE(file->WasWritten());
}

}  // namespace
}  // namespace shardkeep::testing
