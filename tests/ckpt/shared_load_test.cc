// These tests count what the ranks of a load ask of the storage, and check what they get.
#include <array>
#include <cstdlib>

#include <fmt/core.h>

#include "ckpt/shardkeep.h"
#include "convert/convert.h"
#include "convert/open_source.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using Wish = std::function<Box(const Dims& shape, int rank, int ranks)>;

Box PartAlong(size_t dim, const Dims& shape, int index, int count) {
  Box box = WholeBox(shape);
  box.offset[dim] = shape[dim] * index / count;
  box.shape[dim] = shape[dim] * (index + 1) / count - box.offset[dim];
  return box;
}

Box Replica(const Dims& shape, int, int) { return WholeBox(shape); }
Box Rows(const Dims& shape, int rank, int ranks) { return PartAlong(0, shape, rank, ranks); }
Box Columns(const Dims& shape, int rank, int ranks) { return PartAlong(1, shape, rank, ranks); }
Box RowsInTwoGroups(const Dims& shape, int rank, int) { return PartAlong(0, shape, rank % 2, 2); }
Box WholeOnFirstElseRows(const Dims& shape, int rank, int ranks) {
  return rank == 0 ? WholeBox(shape) : Rows(shape, rank, ranks);
}

class SharedLoadTest : public ::testing::Test {
 protected:
  void MakeTensors(const std::vector<Dims>& shapes) {
    Random random(1);
    tensors.clear();
    for (const Dims& shape : shapes)
      tensors.push_back(MakeTensor(random, fmt::format("t{}", tensors.size()), DType::kF32, shape));
  }

  // Describes the parts of `copies`, which stand for the tensors, that `wish` gives to `rank`.
  StateDict StateOf(std::vector<std::string>& copies, const Wish& wish, int rank, int ranks) const {
    StateDict state;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const TestTensor& tensor = tensors[i];
      const Piece whole = DensePiece(WholeBox(tensor.shape), copies[i].data());
      state.AddPieces(tensor.name, tensor.dtype, tensor.shape,
                      {SubPiece(whole, tensor.dtype, wish(tensor.shape, rank, ranks))});
    }
    return state;
  }

  void SaveBy(int ranks, const Wish& wish) {
    std::vector<std::string> copies;
    copies.reserve(tensors.size());
    for (const TestTensor& tensor : tensors) copies.push_back(tensor.bytes);
    const auto job = [&](const Context& context, int rank) {
      Save(StateOf(copies, wish, rank, ranks), native, context, {.overwrite = true});
    };
    RunRanks(ranks, job, base);
  }

  std::string As(Format format) {
    if (format == Format::kShardkeep) return native;
    std::string path = dir / FormatName(format);
    Convert(OpenCheckpoint(native), path, base, {.format = format, .overwrite = true});
    return path;
  }

  // Loads `path` on `ranks` and checks the result. The counts of `fs` are then those of the load.
  std::optional<Error> TryLoad(const std::string& path, int ranks, const Wish& wish) {
    const auto job = [&](const Context& context, int rank) {
      const SourcePtr source = OpenSource(path, context);
      context.group().OnRoot([&] { fs.bytes_read = 0; });
      std::vector<std::string> copies;
      copies.reserve(tensors.size());
      for (const TestTensor& tensor : tensors) copies.emplace_back(tensor.bytes.size(), '\0');
      StateDict state = StateOf(copies, wish, rank, ranks);
      Load(state, *source, context);
      for (size_t i = 0; i < tensors.size(); ++i) {
        const Box box = wish(tensors[i].shape, rank, ranks);
        const int64_t row_bytes = 4 * tensors[i].shape[1];
        for (int64_t row = box.offset[0]; row < box.offset[0] + box.shape[0]; ++row) {
          const int64_t at = row * row_bytes + 4 * box.offset[1];
          ASSERT_EQ(std::memcmp(&copies[i][at], &tensors[i].bytes[at], 4 * box.shape[1]), 0);
        }
      }
    };
    return TryRanks(ranks, job, base);
  }

  // Returns how many times the tensors' size the ranks read in a load.
  double ReadFactor(const std::string& path, int ranks, const Wish& wish) {
    if (const std::optional<Error> error = TryLoad(path, ranks, wish))
      ADD_FAILURE() << error->what();
    size_t size_bytes = 0;
    for (const TestTensor& tensor : tensors) size_bytes += tensor.bytes.size();
    return static_cast<double>(fs.bytes_read) / static_cast<double>(size_bytes);
  }

  TempDir dir;
  std::string native = dir / "checkpoint";
  std::vector<TestTensor> tensors;
  HookedFileSystem fs;
  Context base{.file_system = &fs, .threads = 2, .on_note = [](const std::string&) {}};
};

TEST_F(SharedLoadTest, RanksReadEachByteOnceInEveryFormat) {
  MakeTensors({{1100, 1024}, {300, 500}, {40, 24}, {40, 24}});
  SaveBy(4, Rows);
  fs.looks_cold = true;
  fs.real_direct = false;
  for (const Format format :
       {Format::kShardkeep, Format::kSafetensors, Format::kTorch, Format::kDcp, Format::kHdf5}) {
    const std::string path = As(format);
    for (const int ranks : {3, 8}) {
      int number = 0;
      for (const Wish wish : {Replica, Rows, Columns, RowsInTwoGroups, WholeOnFirstElseRows}) {
        SCOPED_TRACE(fmt::format("{}, {} ranks, wish {}", FormatName(format), ranks, number++));
        EXPECT_THAT(ReadFactor(path, ranks, wish),
                    ::testing::AllOf(::testing::Ge(1), ::testing::Le(1.2)));
      }
    }
  }
}

TEST_F(SharedLoadTest, EachShardOfReplicasIsOpenedByOneRank) {
  MakeTensors(std::vector<Dims>(64, {64, 32}));
  for (const int ranks : {6, 24}) {
    for (const Wish saved : {Replica, Rows}) {
      SaveBy(ranks, saved);
      std::atomic<int> opens = 0;
      fs.hook = [&](std::string_view call, const std::string& path) {
        if (call == "open" && path.ends_with(".h5")) ++opens;
      };
      EXPECT_LE(ReadFactor(native, ranks, Replica), 1.2);
      fs.hook = nullptr;
      EXPECT_EQ(opens, ranks);
    }
  }
}

TEST_F(SharedLoadTest, FewRanksCopyFromThePageCacheInsteadOfSharing) {
  MakeTensors({{300, 500}});
  SaveBy(2, Rows);
  for (const std::string& shard : ShardsIn(native)) Slurp(shard);
  fs.can_map = true;
  EXPECT_GE(ReadFactor(native, 4, Replica), 4);
  EXPECT_LE(ReadFactor(native, 5, Replica), 1.2);
  fs.looks_cold = true;
  EXPECT_LE(ReadFactor(native, 4, Replica), 1.2);
}

TEST_F(SharedLoadTest, SharingCanBeTurnedOff) {
  MakeTensors({{300, 500}});
  SaveBy(1, Replica);
  setenv("SHARDKEEP_SHARE_READS", "0", 1);
  EXPECT_GE(ReadFactor(native, 3, Replica), 3);
  setenv("SHARDKEEP_SHARE_READS", "no", 1);
  const std::optional<Error> error = TryLoad(native, 3, Replica);
  unsetenv("SHARDKEEP_SHARE_READS");
  EXPECT_THAT(error, ::testing::Optional(IsError(ErrorKind::kInvalidArgument, "Set it to 0 or 1")));
}

TEST_F(SharedLoadTest, DamageIsFoundWhicheverRankReadsIt) {
  MakeTensors({{1100, 1024}});
  SaveBy(1, Replica);
  const Wish ends = [](const Dims& shape, int rank, int) { return Rows(shape, 4 * rank, 5); };
  for (const Format format : {Format::kShardkeep, Format::kTorch}) {
    const std::string path = As(format);
    const std::string file = format == Format::kShardkeep ? ShardsIn(path)[0] : path;
    for (const int64_t byte : {100'000, 2'200'000, 4'400'000}) {
      SCOPED_TRACE(fmt::format("{}, byte {}", FormatName(format), byte));
      FlipBit(file, 8 * byte);
      const auto is_damage = ::testing::Optional(IsError(ErrorKind::kCorrupt, "'t0' is damaged"));
      for (const Wish wish : {Replica, Rows, Columns}) {
        // The tensors of a failed load hold unspecified bytes, and TryLoad does not look at them.
        EXPECT_THAT(TryLoad(path, 3, wish), is_damage);
      }
      // A record's CRC vouches for its ends only together with the middle, which no rank wants.
      if (format == Format::kTorch) {
        EXPECT_THAT(TryLoad(path, 2, ends), is_damage);
      }
      FlipBit(file, 8 * byte);
    }
    EXPECT_LE(ReadFactor(path, 2, ends), 1.2);
  }
}

// Without sharing, the ranks read parts of one record that overlap in every way.
TEST_F(SharedLoadTest, OverlappingPartsOfARecordAreCheckedTogether) {
  MakeTensors({{60, 100}});
  SaveBy(1, Replica);
  const std::string path = As(Format::kTorch);
  const auto first_byte = static_cast<int64_t>(Slurp(path).find(tensors[0].bytes));
  setenv("SHARDKEEP_SHARE_READS", "0", 1);
  for (int seed = 0; seed < 25; ++seed) {
    SCOPED_TRACE(seed);
    const Wish wish = [seed](const Dims& shape, int rank, int) {
      Random random(seed * 8 + rank);
      const int64_t begin = 10 * random.Between(0, 5);
      return Box{{begin, 0}, {10 * random.Between(1, 6 - begin / 10), shape[1]}};
    };
    EXPECT_EQ(TryLoad(path, 4, wish), std::nullopt);
    const int64_t bit = 8 * first_byte + Random(seed).Between(0, 8 * 24'000 - 1);
    FlipBit(path, bit);
    EXPECT_THAT(TryLoad(path, 4, wish), ::testing::Optional(IsError(ErrorKind::kCorrupt, "CRC")));
    FlipBit(path, bit);
  }
  unsetenv("SHARDKEEP_SHARE_READS");
}

// Each of two hosts has the file on a disk of its own, and one of the two copies is damaged.
TEST_F(SharedLoadTest, DamageThatOnlySomeRanksSeeIsFound) {
  MakeTensors({{64, 64}});
  SaveBy(1, Replica);
  const std::string path = As(Format::kTorch);
  const auto first_byte = static_cast<int64_t>(Slurp(path).find(tensors[0].bytes));
  setenv("SHARDKEEP_SHARE_READS", "0", 1);
  for (const int ranks : {2, 4}) {
    for (const int bad_host : {0, 1}) {
      std::array<HookedFileSystem, 2> disks;
      disks[bad_host].damaged_byte = first_byte + 4 * (30 * 64 + 5 + 32 * int64_t{bad_host});
      const auto job = [&](Context context, int rank) {
        context.file_system = &disks[2 * rank / ranks];
        std::vector<std::string> own = {std::string(tensors[0].bytes.size(), '\0')};
        StateDict state = StateOf(own, Columns, rank, ranks);
        Load(state, *OpenSource(path, context), context);
      };
      EXPECT_THAT(TryRanks(ranks, job), ::testing::Optional(IsError(ErrorKind::kCorrupt, "CRC")));
    }
  }
  unsetenv("SHARDKEEP_SHARE_READS");
}

TEST_F(SharedLoadTest, EachRankCastsWhatItReceivesAndReportsItsProgress) {
  std::vector<float> saved(300'000, 1.5F);
  StateDict state;
  state.Add(Whole("w", {std::ssize(saved)}), DType::kF32, saved.data());
  state.AddAlias("tied", "w");
  Save(state, native, base);
  const auto job = [&](Context context, int rank) {
    std::pair<int64_t, int64_t> last;
    context.progress = [&](int64_t done, int64_t total) { last = {done, total}; };
    std::vector<float> narrow(saved.size());
    std::vector<double> wide(saved.size());
    StateDict loaded;
    loaded.Add(Whole(rank == 0 ? "w" : "tied", {std::ssize(saved)}), DType::kF32, narrow.data());
    loaded.Add(Whole(rank == 0 ? "tied" : "w", {std::ssize(saved)}), DType::kF64, wide.data());
    Load(loaded, native, context, {.cast = true});
    EXPECT_EQ(narrow, saved);
    EXPECT_EQ(wide, std::vector<double>(saved.size(), 1.5));
    EXPECT_THAT(last, ::testing::Pair(2'400'000, 2'400'000));
  };
  RunRanks(3, job, base);
  EXPECT_LE(fs.bytes_read, 1'440'000);
}

TEST_F(SharedLoadTest, RanksMayHaveOpenedTheSameTensorsInDifferentLayouts) {
  MakeTensors({{40, 24}});
  SaveBy(2, Rows);
  const std::string by_rows = std::exchange(native, dir / "by columns");
  SaveBy(3, Columns);
  RunRanks(2, [&](const Context& context, int rank) {
    std::vector<std::string> copies = {std::string(tensors[0].bytes.size(), '\0')};
    StateDict state = StateOf(copies, Replica, rank, 2);
    Load(state, *OpenCheckpoint(rank == 0 ? by_rows : native), context);
    EXPECT_TRUE(copies[0] == tensors[0].bytes);
  });
}

}  // namespace
}  // namespace shardkeep::testing
