#include <atomic>
#include <filesystem>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "ckpt/io/file_util.h"
#include "tests/support/faulty_file_system.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/data/small_tokenizer.h"
#include "train/data/dataset.h"

namespace shardkeep::train {
namespace {

using ::testing::ElementsAre;
using testing::ErrorOf;
using testing::Fault;
using ::testing::HasSubstr;
using testing::NamesIn;
using testing::Says;
using ::testing::SizeIs;
using testing::Spill;
using namespace std::string_literals;

constexpr size_t kPartBytes = 64 * kKiB;  // Text is read in parts of this size.

class TextTest : public ::testing::Test {
 protected:
  TextTest() {
    Spill(options.path, "wxyz");
    fs.hook = [&](std::string_view call, const std::string&) { created += int{call == "create"}; };
  }

  std::vector<int32_t> Ids(std::string_view text) {
    Spill(options.path, text);
    return TokenizeFile(options.path, *options.tokenizer, context);
  }

  std::vector<int32_t> Labels() { return OpenDataset(options, context)->Get(0, 0).labels; }
  std::vector<std::string> Cached() const { return NamesIn(options.cache_directory); }

  testing::TempDir directory;
  DatasetOptions options{.path = directory / "corpus.txt",
                         .seq_len = 3,
                         .vocab_size = 300,
                         .tokenizer = TokenizerFile{SmallTokenizer(), "tokenizer.json"},
                         .cache_directory = directory / "run/cache"};
  testing::HookedFileSystem fs;
  std::atomic<int> created = 0;
  std::string notes;
  Context context{.file_system = &fs,
                  .on_note = [this](const std::string& note) { notes += note; }};
};

TEST_F(TextTest, DropsTheByteOrderMarkAndUnifiesLineEnds) {
  EXPECT_THAT(Ids("\uFEFFx\r\ny\rz\r"), ElementsAre('x', '\n', 'y', '\n', 'z', '\n'));
  EXPECT_THAT(Ids("x\uFEFF"), ElementsAre('x', 0xEF, 0xBB, 0xBF));
}

TEST_F(TextTest, ReadsAcrossTheEndOfAPart) {
  for (size_t before = kPartBytes - 8; before <= kPartBytes; ++before) {
    const std::vector<int32_t> ids = Ids(std::string(before, 'x') + "\r\n\U0001F600\r");
    ASSERT_THAT(std::vector(ids.begin() + before, ids.end()),
                ElementsAre('\n', 0xF0, 0x9F, 0x98, 0x80, '\n'));
  }
}

TEST_F(TextTest, NamesTheLineThatIsNotUtf8) {
  std::string lines;
  for (int i = 0; i < 20000; ++i) lines += "\u00E9\r\n";
  for (const char* bad : {"\xE9 x", "\xE9", "\x80\x80\x80\x80\x80", "\xED\xA0\x80", "\xC0\xAF"}) {
    EXPECT_TRUE(Says(ErrorOf([&] { Ids(lines + "caf" + bad); }), ErrorKind::kInvalidArgument,
                     {options.path, "line 20001 ", fmt::format("0x{:02X}", uint8_t(bad[0]))}));
  }
}

TEST_F(TextTest, SaysWhatAFileIsIfNotText) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "empty"},
      {"\uFEFF", "empty"},
      {"\xFF\xFEx\0"s, "Save text as UTF-8"},
      {"\xFF\xFE\x2D\x4E", "line 1 is not valid UTF-8"},
      {"x\0y\0"s, "Save text as UTF-8"},
      {"\x28\xB5\x2F\xFD", "zstd"},
      {"PK\x03\x04", ".npz"},
      {"PAR1\x15\x04", "Parquet"},
      {"\uFEFF{\"text\": \"a\"}\r\n{\"text\": \"b\"}\r\n", "jq -r"},
      {"[\n  {\n    \"text\": \"a\"\n  }\n]", "JSON"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
  };
  for (const auto& [bytes, advice] : cases) {
    Spill(options.path, bytes);
    EXPECT_TRUE(
        Says(ErrorOf([&] { Labels(); }), ErrorKind::kInvalidArgument, {options.path, advice}));
  }
  EXPECT_THAT(Ids("{\"x\"} is a set.\n{y}"), SizeIs(18));
  options.path = directory.path();
  EXPECT_TRUE(Says(ErrorOf([&] { Labels(); }), ErrorKind::kInvalidArgument, {"a directory"}));
}

TEST_F(TextTest, NeedsTheModelsTokenizer) {
  options.vocab_size = 'z';
  EXPECT_TRUE(Says(ErrorOf([&] { Labels(); }), ErrorKind::kInvalidArgument,
                   {options.path, "up to 122", "end at 121", "the option `tokenizer`"}));
  options.tokenizer.reset();
  EXPECT_TRUE(
      Says(ErrorOf([&] { Labels(); }), ErrorKind::kInvalidArgument, {"the option `tokenizer`"}));
}

TEST_F(TextTest, TokenizesOnceForEachTextAndTokenizer) {
  testing::RunRanks(
      3,
      [&](const Context& job, int) {
        EXPECT_THAT(OpenDataset(options, job)->Get(0, 0).labels, ElementsAre('x', 'y', 'z'));
      },
      context);
  options.path = directory / "moved.txt";
  Spill(options.path, "wxyz");
  EXPECT_THAT(Labels(), ElementsAre('x', 'y', 'z'));
  EXPECT_EQ(created, 1);

  Spill(options.path, "wxyy");
  EXPECT_THAT(Labels(), ElementsAre('x', 'y', 'y'));
  options.vocab_size = 70001;
  options.tokenizer->text =
      SmallTokenizer("", R"("vocab": {"w": 0, "x": 65536, "y": 70000}, "merges": [])");
  EXPECT_THAT(Labels(), ElementsAre(65536, 70000, 70000));
}

TEST_F(TextTest, RebuildsADamagedCache) {
  Labels();
  const std::string path = options.cache_directory + "/" + Cached().at(0);
  const std::string whole = testing::Slurp(path);
  for (size_t at = 0; at < whole.size(); ++at) {
    testing::FlipBit(path, 8 * at + at % 8);
    ASSERT_THAT(Labels(), ElementsAre('x', 'y', 'z'));
    ASSERT_EQ(testing::Slurp(path), whole) << at;
  }
  for (const std::string& other : {""s, whole.substr(2), whole.substr(0, 33), whole + "x"}) {
    Spill(path, other);
    ASSERT_THAT(Labels(), ElementsAre('x', 'y', 'z'));
  }
  EXPECT_THAT(notes, HasSubstr(path + " is damaged"));
}

TEST_F(TextTest, AFailureAtAnyCallLeavesNothingWrongBehind) {
  options.path = "/corpus.txt";
  options.cache_directory = "/cache";
  for (const Fault fault : {Fault::kKill, Fault::kStaysFull}) {
    int at = 0;
    for (bool reached = true; reached; ++at) {
      testing::SharedDisk disk;
      testing::FaultyFileSystem healthy(disk);
      WriteFile(healthy, options.path, AsBytes("wxyz"));
      testing::FaultyFileSystem failing(disk);
      reached = false;
      failing.hook = [&](const testing::Call& call) {
        reached = reached || call.number == at;
        return call.number == at && CanHappen(fault, call) ? fault : Fault::kNone;
      };
      testing::TryRanks(1, [&](const Context&, int) { OpenDataset(options, {nullptr, &failing}); });
      context.file_system = &healthy;
      ASSERT_THAT(Labels(), ElementsAre('x', 'y', 'z')) << at;
      ASSERT_THAT(healthy.List("/cache"), SizeIs(1)) << at;
    }
    EXPECT_GT(at, 15);
  }
  EXPECT_EQ(notes, "");
}

TEST_F(TextTest, RemovesAnotherTextsPartialFileOnlyOnceItIsAbandoned) {
  std::filesystem::create_directories(options.cache_directory);
  const std::string partial = options.cache_directory + "/0-0.tokens1.partial-0";
  Spill(partial, "");
  Labels();
  ASSERT_THAT(Cached(), SizeIs(2));
  std::filesystem::last_write_time(
      partial, std::filesystem::last_write_time(partial) - std::chrono::hours(1));
  Labels();
  EXPECT_THAT(Cached(), ElementsAre(::testing::EndsWith(".tokens1")));
}

TEST_F(TextTest, TwoJobsMayTokenizeTheSameTextAtOnce) {
  fs.hook = [&](std::string_view call, const std::string&) {
    if (call == "rename") OpenDataset(options, {});
  };
  EXPECT_THAT(Labels(), ElementsAre('x', 'y', 'z'));
  EXPECT_THAT(Cached(), SizeIs(1));
}

TEST_F(TextTest, DoesNotCacheATextThatChangesMeanwhile) {
  fs.hook = [&](std::string_view call, const std::string&) {
    if (call == "create") Spill(options.path, "wxyy");
  };
  EXPECT_TRUE(Says(ErrorOf([&] { Labels(); }), ErrorKind::kReplaced, {options.path, "changed"}));
  EXPECT_THAT(Cached(), SizeIs(0));
}

}  // namespace
}  // namespace shardkeep::train
