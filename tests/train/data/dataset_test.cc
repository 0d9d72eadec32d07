#include "train/data/dataset.h"

#include <filesystem>
#include <fstream>
#include <numeric>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "train/device/ops.h"

namespace shardkeep::train {
namespace {

using ::testing::ElementsAre;
using testing::ErrorOf;
using ::testing::HasSubstr;
using testing::Says;
using testing::Spill;

std::vector<int32_t> Counting(int count) {
  std::vector<int32_t> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

std::string BytesOf(const std::vector<int32_t>& ids) {
  return {reinterpret_cast<const char*>(ids.data()), 4 * ids.size()};
}

std::string Npy(std::string_view shape, const std::vector<int32_t>& ids) {
  const std::string header =
      fmt::format("{{'descr': '<i4', 'fortran_order': False, 'shape': ({}), }}\n", shape);
  std::string file("\x93NUMPY\1\0", 8);
  AppendScalar<uint16_t>(file, header.size());
  return file + header + BytesOf(ids);
}

// Returns a Megatron index of one document with sequences of 4 and 6 ids.
std::string MegatronIndex() {
  std::string file("MMIDIDX\0\0", 9);
  AppendScalar<uint64_t>(file, 1);
  file += '\4';
  for (const int64_t count : {2, 2}) AppendScalar(file, count);
  file += BytesOf({4, 6});
  for (const int64_t offset : {0, 16, 0, 2}) AppendScalar(file, offset);
  return file;
}

class DatasetTest : public ::testing::Test {
 protected:
  std::shared_ptr<const Dataset> Open(std::string_view bytes) {
    Spill(options.path, bytes);
    return OpenDataset(options, context);
  }

  Error Refusal(std::string_view bytes) {
    return ErrorOf([&] { Open(bytes); });
  }

  testing::TempDir directory;
  DatasetOptions options{.path = directory / "data", .seq_len = 3, .vocab_size = 1 << 24};
  Context context;
};

TEST_F(DatasetTest, LabelsEachTokenWithTheNextAndDropsTheRest) {
  EXPECT_EQ(Open(Npy("9,", Counting(9)))->size(), 2);
  const auto dataset = Open(Npy("10,", Counting(10)));
  ASSERT_EQ(dataset->size(), 3);
  EXPECT_THAT(dataset->Get(2, 0).ids, ElementsAre(6, 7, 8));
  EXPECT_THAT(dataset->Get(2, 0).labels, ElementsAre(7, 8, 9));
  EXPECT_TRUE(dataset->Get(2, 0).mask.empty());
  EXPECT_THROW(dataset->Get(3, 0), Error);
  EXPECT_THROW(dataset->Get(-1, 0), Error);
}

TEST_F(DatasetTest, TakesRowsAsSamplesOnlyIfTheyFit) {
  std::string notes;
  context.on_note = [&](const std::string& note) { notes += note; };
  EXPECT_THAT(Open(Npy("4, 3", Counting(12)))->Get(3, 0).labels, ElementsAre(10, 11, kNoLabel));
  EXPECT_THAT(Open(Npy("3, 4", Counting(12)))->Get(2, 0).labels, ElementsAre(9, 10, 11));
  EXPECT_EQ(notes, "");
  EXPECT_THAT(Open(Npy("2, 6", Counting(12)))->Get(1, 0).labels, ElementsAre(4, 5, 6));
  EXPECT_THAT(notes, HasSubstr("rows have 6 tokens"));
}

TEST_F(DatasetTest, NeedsOneSample) {
  EXPECT_TRUE(Says(Refusal(Npy("3,", Counting(3))), ErrorKind::kInvalidArgument,
                   {options.path, "3 tokens", "data.seq_len"}));
  EXPECT_TRUE(Says(Refusal(Npy("0, 3", {})), ErrorKind::kInvalidArgument, {"0 tokens"}));
  options.seq_len = INT64_MAX;
  EXPECT_TRUE(Says(Refusal(Npy("3,", Counting(3))), ErrorKind::kInvalidArgument, {"3 tokens"}));
}

TEST_F(DatasetTest, NamesThePlaceOfAnIdOutsideTheVocabulary) {
  options.vocab_size = 10;
  EXPECT_TRUE(Says(Refusal(Npy("4,", {9, 1, 10, 2})), ErrorKind::kInvalidArgument,
                   {options.path, "position 2 is 10", "end at 9"}));
  EXPECT_TRUE(Says(Refusal(Npy("2, 3", {0, 1, 2, 3, 4, -100})), ErrorKind::kInvalidArgument,
                   {"row 1, column 2 is -100"}));
}

TEST_F(DatasetTest, ReadsALargeFileOnlyAsNeeded) {
  constexpr int64_t kCount = int64_t{5} << 30;
  testing::HookedFileSystem fs;
  context.file_system = &fs;
  const std::string start = Npy(fmt::format("{},", kCount + 1), {});
  Spill(options.path, start);
  std::filesystem::resize_file(options.path, start.size() + 4 * (kCount - 1));
  std::ofstream(options.path, std::ios::app) << BytesOf({7, 8});
  options.seq_len = 2;
  const auto dataset = OpenDataset(options, context);
  ASSERT_EQ(dataset->size(), kCount / 2);
  EXPECT_THAT(dataset->Get(kCount / 2 - 1, 0).labels, ElementsAre(7, 8));
  EXPECT_LT(fs.bytes_read, 5 * kMiB);
}

TEST_F(DatasetTest, RefusesAnNpyOfAnyOtherSize) {
  const std::string whole = Npy("2, 4", Counting(8));
  for (size_t size = 1; size < whole.size(); ++size) {
    ASSERT_THAT(Refusal(whole.substr(0, size)).what(), HasSubstr(options.path)) << size;
  }
  EXPECT_TRUE(Says(Refusal(whole + whole), ErrorKind::kCorrupt, {"several arrays"}));
  for (const char* shape : {"4611686018427387906, 4", "99999999999999999999,", "-8,"}) {
    EXPECT_TRUE(Says(Refusal(Npy(shape, Counting(8))), ErrorKind::kCorrupt, {"header is damaged"}));
  }
}

TEST_F(DatasetTest, DamageToAHeaderNeverGivesOtherSamples) {
  Spill(directory / "pair.bin", BytesOf(Counting(10)));
  for (const auto& [name, whole] :
       {std::pair{"ids.npy", Npy("10,", Counting(10))}, {"pair.idx", MegatronIndex()}}) {
    options.path = directory / name;
    const uint64_t expected = Open(whole)->fingerprint();
    for (size_t at = 0; at < whole.size(); ++at) {
      std::string damaged = whole;
      damaged[at] = '\xF3';
      if (options.path.ends_with(".npy") && at >= whole.size() - 40) break;
      try {
        ASSERT_EQ(Open(damaged)->fingerprint(), expected) << name << ", byte " << at;
      } catch (const Error& error) {
        ASSERT_THAT(error.what(), HasSubstr(options.path));
      }
    }
  }
}

TEST_F(DatasetTest, SaysWhichHalfOfAMegatronPairIsWrong) {
  const std::string data = options.path + ".bin";
  const std::string index = options.path + ".idx";
  const auto refusal = [&] { return ErrorOf([&] { OpenDataset(options, context); }); };
  EXPECT_TRUE(Says(refusal(), ErrorKind::kNotFound, {"no such file", "data.path"}));
  Spill(data, BytesOf(Counting(9)));
  EXPECT_TRUE(Says(refusal(), ErrorKind::kNotFound, {"there is no " + index, "numpy.fromfile"}));
  Spill(index, MegatronIndex());
  EXPECT_TRUE(Says(refusal(), ErrorKind::kCorrupt, {data, "36 bytes", "40 bytes"}));
  std::filesystem::remove(data);
  EXPECT_TRUE(Says(refusal(), ErrorKind::kNotFound, {"only the index", data}));
  Spill(index, MegatronIndex().substr(0, 60));
  EXPECT_TRUE(Says(refusal(), ErrorKind::kCorrupt, {index, "cut off"}));
}

TEST_F(DatasetTest, FingerprintFollowsTheSamplesAndNothingElse) {
  const uint64_t first = Open(Npy("10,", Counting(10)))->fingerprint();
  EXPECT_EQ(first, 0xDDF9216882CE75FCU);  // Checkpoints of earlier releases hold this value.
  for (int at = 0; at < 10; ++at) {
    std::vector<int32_t> ids = Counting(10);
    ++ids[at];
    EXPECT_NE(Open(Npy("10,", ids))->fingerprint(), first) << at;
  }
  Spill(directory / "pair.idx", MegatronIndex());
  options.path = directory / "pair.bin";
  EXPECT_EQ(Open(BytesOf(Counting(10)))->fingerprint(), first);
  options.seq_len = 9;
  EXPECT_NE(OpenDataset(options, context)->fingerprint(), first);
}

TEST_F(DatasetTest, SubsetsCountFromTheirStart) {
  const auto dataset = Open(Npy("13,", Counting(13)));
  const auto middle = Subset(dataset, 1, 3);
  ASSERT_EQ(middle->size(), 2);
  EXPECT_THAT(middle->Get(1, 0).ids, ElementsAre(6, 7, 8));
  EXPECT_THROW(middle->Get(2, 0), Error);
  EXPECT_NE(middle->fingerprint(), Subset(dataset, 0, 2)->fingerprint());
  EXPECT_THROW(Subset(dataset, 2, 5), Error);
}

TEST_F(DatasetTest, NoticesWritesButOutlivesAReplacement) {
  const auto written = Open(Npy("4,", {0, 1, 2, 3}));
  std::ofstream(options.path, std::ios::app) << "more";
  EXPECT_TRUE(Says(ErrorOf([&] { written->Get(0, 0); }), ErrorKind::kReplaced, {options.path}));

  const auto replaced = Open(Npy("4,", {4, 5, 6, 7}));
  Spill(directory / "new", Npy("4,", {0, 0, 0, 0}));
  std::filesystem::rename(directory / "new", options.path);
  EXPECT_THAT(replaced->Get(0, 0).ids, ElementsAre(4, 5, 6));
}

TEST_F(DatasetTest, AllRanksFailIfOneHasOtherDataOrNone) {
  const auto open = [&](const Context& job, int rank) {
    DatasetOptions own = options;
    if (rank == 2) own.path = directory / "other";
    OpenDataset(own, job);
  };
  Spill(options.path, Npy("4,", {0, 1, 2, 3}));
  EXPECT_TRUE(Says(testing::RanksError(3, open), ErrorKind::kNotFound, {"other"}));
  Spill(directory / "other", Npy("4,", {0, 1, 2, 4}));
  EXPECT_TRUE(Says(testing::RanksError(3, open), ErrorKind::kInvalidArgument, {"different data"}));
}

}  // namespace
}  // namespace shardkeep::train
