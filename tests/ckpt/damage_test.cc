#include <filesystem>

#include <fmt/core.h>

#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/sanitizers.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

class DamageTest : public ::testing::Test {
 protected:
  void SetUp() override {
    fs.real_direct = false;
    SaveTo(path, tensor);
  }

  void SaveTo(const std::string& directory, const TestTensor& values) {
    RunRanks(
        2,
        [&](const Context& context, int rank) {
          const Sharding columns = EvenSplit(Whole("w", values.shape), 1, 2, rank);
          const std::string bytes = values.BytesOf(columns.tensors[0].parts[0].box);
          StateDict state;
          state.Add(columns, values.dtype, bytes.data());
          state.SetObject("step", 7);
          state.SetPerRankObject("rng", fmt::format("state of {}", rank));
          Save(state, directory, context, {.overwrite = true});
        },
        base);
  }

  std::vector<std::string> Files() const {
    std::vector<std::string> files = ShardsIn(path);
    files.push_back(path + "/manifest");
    return files;
  }

  // Expects that Verify reports damage to `name` in `file`, and that a load fails or is right.
  // Returns whether the load failed.
  bool ExpectCaught(const std::string& file, const std::string& name = "") {
    const VerifyReport report = Verify(path, base);
    EXPECT_TRUE(std::ranges::any_of(report.damage, [&](const Damage& damage) {
      return damage.name == name && damage.message.starts_with(file + ": ");
    })) << (report.ok() ? "no damage" : report.damage[0].message);
    try {
      const SourcePtr source = OpenCheckpoint(path, base);
      EXPECT_TRUE(ReadWhole(*source, "w") == tensor.bytes);
      EXPECT_EQ(source->ReadObject("step"), Value(7));
      EXPECT_THAT(ReadPerRankObject(*source, "rng"),
                  ::testing::ElementsAre("state of 0", "state of 1"));
      return false;
    } catch (const Error& error) {
      EXPECT_TRUE(Says(error, ErrorKind::kCorrupt, {path, name}));
      return true;
    }
  }

  TempDir dir;
  std::string path = dir / "checkpoint";
  HookedFileSystem fs;
  Context base{.file_system = &fs, .threads = 1};
  Random random{1};
  TestTensor tensor = MakeTensor(random, "w", DType::kF32, {3, 4});
};

TEST_F(DamageTest, EveryFlippedBitIsCaughtAndPlaced) {
  const std::string piece = tensor.BytesOf({{0, 2}, {3, 2}});
  // The last shard has every kind of region.
  for (const std::string& file : {Files()[1], Files()[2]}) {
    const std::string bytes = Slurp(file);
    const auto lies_in = [&](size_t at, const std::string& part, size_t before) {
      const size_t start = bytes.find(part);
      return start != std::string::npos && at + before >= start && at < start + part.size();
    };
    // Flipping every seventh bit still hits every byte, and every place in a byte in turn.
    constexpr int64_t kStride = kIsSanitized ? 7 : 1;
    for (int64_t bit = 0; bit < 8 * std::ssize(bytes) && !HasFailure(); bit += kStride) {
      SCOPED_TRACE(fmt::format("{} bit {}", file, bit));
      std::string name;
      if (lies_in(bit / 8, piece, 0)) name = "w";
      if (lies_in(bit / 8, "state of 1", 10)) name = "rng@rank1of2";
      FlipBit(file, bit);
      const bool load_failed = ExpectCaught(file, name);
      EXPECT_TRUE(load_failed || name.empty());
      FlipBit(file, bit);
    }
  }
  EXPECT_TRUE(Verify(path).ok());
}

TEST_F(DamageTest, FlipsInLargeFilesAreCaughtByWhicheverRankReadsThem) {
  tensor = MakeTensor(random, "w", DType::kF32, {2501, 1802});
  SaveTo(path, tensor);
  const std::string file = Files()[0];
  for (const int64_t at : {4 * kMiB - 1, 4 * kMiB, 4 * kMiB + 4096, 8 * kMiB, int64_t{9'000'000}}) {
    SCOPED_TRACE(at);
    FlipBit(file, 8 * at);
    fs.looks_cold = !fs.looks_cold;
    EXPECT_TRUE(ExpectCaught(file, "w"));
    RunRanks(
        3, [&](const Context& context, int) { EXPECT_EQ(Verify(path, context).damage.size(), 1); },
        base);
    EXPECT_TRUE(Verify(path, base, {.quick = true}).ok());
    FlipBit(file, 8 * at);
  }
}

TEST_F(DamageTest, EveryWrongLengthIsCaught) {
  for (const std::string& file : {Files()[0], Files()[2]}) {
    const std::string bytes = Slurp(file);
    for (size_t size = bytes.size() + 1; size-- > 0 && !HasFailure();) {
      SCOPED_TRACE(fmt::format("{} of {} bytes", file, size));
      std::filesystem::resize_file(file, size == bytes.size() ? size + 1 : size);
      EXPECT_TRUE(ExpectCaught(file));
    }
    Spill(file, bytes);
  }
}

TEST_F(DamageTest, MissingFileIsCaught) {
  for (const std::string& file : Files()) {
    std::filesystem::rename(file, dir / "aside");
    EXPECT_TRUE(ExpectCaught(file));
    EXPECT_FALSE(Verify(path, base, {.quick = true}).ok());
    std::filesystem::rename(dir / "aside", file);
  }
}

TEST_F(DamageTest, SwappedShardsAreCaught) {
  const std::vector<std::string> files = Files();
  const std::string first = Slurp(files[0]);
  ASSERT_EQ(first.size(), Slurp(files[1]).size());
  Spill(files[0], Slurp(files[1]));
  Spill(files[1], first);
  EXPECT_TRUE(ExpectCaught(files[0]));
  EXPECT_TRUE(ExpectCaught(files[1]));
}

TEST_F(DamageTest, ShardOfAnotherSaveIsCaught) {
  SaveTo(dir / "other", MakeTensor(random, "w", DType::kF32, {3, 4}));
  Spill(Files()[1], Slurp(ShardsIn(dir / "other")[1]));
  EXPECT_TRUE(ExpectCaught(Files()[1]));
  EXPECT_FALSE(Verify(path, base, {.quick = true}).ok());
}

TEST_F(DamageTest, VerifyReadsPayloadPastTheCache) {
  fs.hook = [](std::string_view call, const std::string& file) {
    EXPECT_FALSE(call == "read" && file.ends_with(".h5"));
  };
  EXPECT_TRUE(Verify(path, base).ok());
  EXPECT_GE(fs.bytes_read, Slurp(Files()[0]).size() + Slurp(Files()[1]).size());
}

}  // namespace
}  // namespace shardkeep::testing
