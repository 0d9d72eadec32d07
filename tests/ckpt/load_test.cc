#include <filesystem>

#include "ckpt/digest/crc_copy.h"
#include "ckpt/memory/buffer_pool.h"
#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using ::testing::ElementsAre;

class LoadTest : public ::testing::Test {
 protected:
  void SaveBytes(const std::map<std::string, std::string>& tensors) {
    StateDict state;
    for (const auto& [name, bytes] : tensors)
      state.Add(Whole(name, {std::ssize(bytes)}), DType::kU8, bytes.data());
    Save(state, path, base, {.overwrite = true});
  }

  // Returns the bytes read for each byte of `box`, once the manifest and the index are known.
  double Amplification(const TestTensor& tensor, const Box& box) {
    StateDict state;
    state.Add(Whole(tensor.name, tensor.shape), tensor.dtype, tensor.bytes.data());
    Save(state, path, base, {.overwrite = true});
    const SourcePtr source = OpenCheckpoint(path, base);
    std::string bytes(ByteCount(tensor.dtype, ElementCount(box.shape)), '?');
    const TensorRead read{0, DensePiece(box, bytes.data())};
    source->Read({&read, 1});
    fs.bytes_read = 0;
    source->Read({&read, 1});
    EXPECT_EQ(bytes, tensor.BytesOf(box));
    return static_cast<double>(fs.bytes_read) / static_cast<double>(bytes.size());
  }

  TempDir dir;
  std::string path = dir / "checkpoint";
  HookedFileSystem fs;
  Context base{.file_system = &fs};
};

TEST_F(LoadTest, MissingAndUnexpectedNamesComeTogetherBeforeAnyWrite) {
  SaveBytes({{"model.a", "a"}, {"model.b", "b"}, {"model.forgotten", "f"}, {"optimizer.m", "m"}});
  std::string memory = "???";
  const auto load = [&](const Context& context, int rank, bool strict) {
    StateDict state;
    state.Add(Whole(rank == 0 ? "model.a" : "model.b", {1}), DType::kU8, &memory[rank]);
    if (rank == 1) state.Add(Whole("model.new", {1}), DType::kU8, &memory[2]);
    return Load(state, path, context, {.strict = strict});
  };
  const Error error =
      RanksError(2, [&](const Context& context, int rank) { load(context, rank, true); });
  EXPECT_TRUE(Says(error, ErrorKind::kNotFound,
                   {"not stored: 'model.new'.", "not requested: 'model.forgotten'."}));
  EXPECT_EQ(memory, "???");

  RunRanks(2, [&](const Context& context, int rank) {
    const LoadReport report = load(context, rank, false);
    EXPECT_THAT(report.missing, ElementsAre("model.new"));
    EXPECT_THAT(report.unexpected, ElementsAre("model.forgotten"));
  });
  EXPECT_EQ(memory, "ab?");
}

TEST_F(LoadTest, LoadIsStrictIfAnyRankAsksForThat) {
  SaveBytes({{"model.a", "a"}});
  const Error error = RanksError(2, [&](const Context& context, int rank) {
    StateDict state;
    if (rank == 0) state.SetObject("absent");
    Load(state, path, context, {.strict = rank == 1});
  });
  EXPECT_TRUE(Says(error, ErrorKind::kNotFound, {"'absent'"}));
}

TEST_F(LoadTest, SubsetLeavesTheRestAsItIs) {
  SaveBytes({{"model.a", "a"}, {"model.b", "b"}, {"model.old_head", "h"}, {"optimizer.m", "m"}});
  std::string memory = "????";
  StateDict state;
  size_t place = 0;
  for (const char* name : {"model.a", "model.b", "model.new_head", "optimizer.m"}) {
    state.Add(Whole(name, {1}), DType::kU8, &memory[place++]);
  }
  state.SetObject("step", 7);
  EXPECT_TRUE(Says(ErrorOf([&] { Load(state, path, {}, {.include = {"model.a", "modle.*"}}); }),
                   ErrorKind::kNotFound, {"'modle.*'", "selects nothing"}));
  EXPECT_TRUE(Says(ErrorOf([&] { Load(state, path, {}, {.include = {"model.*"}}); }),
                   ErrorKind::kNotFound, {"'model.new_head'", "'model.old_head'"}));
  EXPECT_EQ(memory, "????");
  Load(state, path, {}, {.include = {"model.*"}, .exclude = {"*_head"}});
  EXPECT_EQ(memory, "ab??");
  EXPECT_EQ(state.object("step"), Value(7));
}

TEST_F(LoadTest, PerRankValuesCanBeRenamedOrExcludedByTheirOwnNames) {
  const auto describe = [](const std::string& prefix, int rank) {
    StateDict state;
    state.SetObject(prefix + "position", 40 + std::min(rank, 0));
    state.SetPerRankObject(prefix + "rng", rank);
    return state;
  };
  RunRanks(2, [&](const Context& context, int rank) {
    Save(describe("loader.", rank), path, context);
    StateDict state = describe("data.", -1);
    Load(state, path, context, {.rename = {{"loader.", "data."}}});
    EXPECT_EQ(state.object("data.rng"), Value(rank));
    EXPECT_TRUE(state.objects().at("data.rng").per_rank);
  });
  StateDict state = describe("loader.", -1);
  Load(state, path, {}, {.exclude = {"loader.rng"}});
  EXPECT_EQ(state.object("loader.position"), Value(40));
  EXPECT_EQ(state.object("loader.rng"), Value(-1));
}

TEST_F(LoadTest, EachRankMayRenameInItsOwnWay) {
  SaveBytes({{"net.layers.0.w", "a"}, {"net.layers.1.w", "b"}});
  std::string memory = "??";
  const auto load = [&](const Context& context, int rank) {
    StateDict state;
    state.Add(Whole("stage.w", {1}), DType::kU8, &memory[rank]);
    const std::string layer = "net.layers." + std::to_string(rank) + ".";
    Load(state, path, context, {.rename = {{layer, "stage."}, {"net.", "stage.other."}}});
  };
  EXPECT_TRUE(Says(RanksError(1, load), ErrorKind::kInvalidArgument, {"'net.layers.1.w'"}));
  RunRanks(2, load);
  EXPECT_EQ(memory, "ab");

  StateDict none;
  const LoadOptions colliding{.rename = {{"net.layers.0", "x"}, {"net.layers.1", "x"}}};
  EXPECT_TRUE(Says(ErrorOf([&] { Load(none, path, {}, colliding); }), ErrorKind::kInvalidArgument,
                   {"'net.layers.0.w' and 'net.layers.1.w' into 'x.w'"}));
}

TEST_F(LoadTest, CastIsOnlyOnRequestAndRoundsToNearestEven) {
  const std::vector<float> stored = {1 + 0x1p-8F, 1 + 0x3p-8F, -2, 1e30F};
  int32_t count = 5;
  StateDict saved;
  saved.Add(Whole("w", {2, 2}), DType::kF32, stored.data());
  saved.Add(Whole("count", {}), DType::kI32, &count);
  saved.AddAlias("tied", "w");
  Save(saved, path, base);

  count = 0;
  std::vector<uint16_t> narrow(4);
  std::vector<double> wide(4);
  StateDict state;
  state.Add(Transposed(Whole("w", {2, 2})), DType::kBF16, narrow.data());
  state.Add(Whole("tied", {2, 2}), DType::kF64, wide.data());
  state.Add(Whole("count", {}), DType::kI32, &count);
  EXPECT_TRUE(Says(ErrorOf([&] { Load(state, path); }), ErrorKind::kInvalidArgument, {"cast"}));
  std::string note;
  base.on_note = [&](const std::string& text) { note += text; };
  Load(state, path, base, {.cast = true});
  EXPECT_EQ(note, "");
  EXPECT_THAT(narrow, ElementsAre(0x3F80, 0xC000, 0x3F82, 0x714A));
  EXPECT_THAT(wide, ::testing::ElementsAreArray(stored));
  EXPECT_EQ(count, 5);

  StateDict as_float;
  as_float.Add(Whole("count", {}), DType::kF32, &count);
  EXPECT_TRUE(Says(ErrorOf([&] { Load(as_float, path, {}, {.cast = true}); }),
                   ErrorKind::kInvalidArgument, {"'count'", "I32", "F32"}));

  const auto job = [&](const Context& context, int rank) {
    StateDict half;
    half.Add(EvenSplit(Whole("w", {2, 2}), 0, 2, rank), DType::kF16, &narrow[2 * rank]);
    Load(half, path, context, {.cast = true});
  };
  // Only the second rank's part overflows.
  EXPECT_TRUE(Says(RanksError(2, job), ErrorKind::kInvalidArgument, {path, "'w'", "infinite"}));
}

TEST_F(LoadTest, OneRanksWrongShapeStopsAllBeforeAnyWrite) {
  SaveBytes({{"w", "abcd"}});
  std::string memory(9, '?');
  const Error error = RanksError(2, [&](const Context& context, int rank) {
    StateDict state;
    state.Add(Whole("w", {4 + rank}), DType::kU8, &memory[size_t{4} * rank]);
    Load(state, path, context);
  });
  EXPECT_TRUE(Says(error, ErrorKind::kInvalidArgument, {"rank 1", "'w'", "U8 [4]", "U8 [5]"}));
  EXPECT_EQ(memory, "?????????");
}

TEST_F(LoadTest, ConstMemoryIsNotLoadedInto) {
  SaveBytes({{"w", "abcd"}});
  StateDict state;
  state.Add(Whole("w", {4}), DType::kU8, "????");
  EXPECT_TRUE(Says(ErrorOf([&] { Load(state, path); }), ErrorKind::kInvalidArgument, {"const"}));
}

TEST_F(LoadTest, TyingTensorsThatWereStoredApartNeedsEqualValues) {
  std::string memory = "??";
  StateDict state;
  state.Add(Whole("embedding", {2}), DType::kU8, memory.data());
  state.AddAlias("head", "embedding");
  SaveBytes({{"embedding", "ab"}, {"head", "ac"}});
  EXPECT_TRUE(Says(ErrorOf([&] { Load(state, path); }), ErrorKind::kInvalidArgument,
                   {"'head'", "different values"}));
  SaveBytes({{"embedding", "ab"}, {"head", "ab"}});
  Load(state, path);
  EXPECT_EQ(memory, "ab");
  SaveBytes({{"embedding", "cd"}});
  Load(state, path);
  EXPECT_EQ(memory, "cd");
}

TEST_F(LoadTest, AliasNeedsSomeRankToLoadItsTarget) {
  SaveBytes({{"embedding", "ab"}});
  StateDict state;
  state.AddAlias("head", "embedding");
  EXPECT_TRUE(Says(ErrorOf([&] { Load(state, path); }), ErrorKind::kInvalidArgument,
                   {"not requested: 'embedding'"}));
  EXPECT_TRUE(Says(ErrorOf([&] { Load(state, path, {}, {.exclude = {"embedding"}}); }),
                   ErrorKind::kInvalidArgument, {"select 'head' but not 'embedding'"}));
}

TEST_F(LoadTest, PerRankValuesReturnOnlyToAsManyRanks) {
  RunRanks(
      3,
      [&](const Context& context, int rank) {
        const std::string noise(rank + 1, 'n');
        StateDict state;
        state.SetPerRankObject("rng", 10 * rank);
        state.Add(Whole("noise", {rank + 1}), DType::kU8, noise.data(), {.per_rank = true});
        Save(state, path, context);
      },
      base);
  const auto load = [&](const Context& context, int rank) {
    std::string noise(rank + 1, '?');
    StateDict state;
    state.SetPerRankObject("rng");
    state.Add(Whole("noise", {rank + 1}), DType::kU8, noise.data(), {.per_rank = true});
    Load(state, path, context);
    EXPECT_EQ(state.object("rng").AsInt(), 10 * rank);
    EXPECT_EQ(noise, std::string(rank + 1, 'n'));
  };
  RunRanks(3, load);
  EXPECT_TRUE(Says(RanksError(2, load), ErrorKind::kInvalidArgument, {"by 3 ranks", "on 2"}));
  EXPECT_THAT(ReadPerRankObject(*OpenCheckpoint(path), "rng"), ElementsAre(0, 10, 20));
  EXPECT_EQ(FindPerRankTensor(*OpenCheckpoint(path), "noise").size(), 3);
}

TEST_F(LoadTest, RankOpensOnlyTheShardsThatItNeeds) {
  RunRanks(
      4,
      [&](const Context& context, int rank) {
        StateDict state;
        state.Add(EvenSplit(Whole("w", {8}), 0, 4, rank), DType::kU8,
                  &"abcdefgh"[size_t{2} * rank]);
        Save(state, path, context);
      },
      base);
  std::vector<std::string> opened;
  fs.hook = [&](std::string_view call, const std::string& file) {
    if (call == "open" && file.ends_with(".h5")) opened.push_back(file);
  };
  std::string memory = "??";
  StateDict state;
  state.Add(Narrow(Whole("w", {8}), 0, 3, 5), DType::kU8, memory.data());
  Load(state, path, {.file_system = &fs, .threads = 1});
  EXPECT_EQ(memory, "de");
  EXPECT_THAT(opened, ElementsAre(ShardsIn(path)[1], ShardsIn(path)[2]));
}

TEST_F(LoadTest, PartialReadsTouchLittleMoreThanTheyNeed) {
  Random random(1);
  const TestTensor tall = MakeTensor(random, "w", DType::kF32, {4000, 768});
  const TestTensor wide = MakeTensor(random, "w", DType::kF32, {100, 32768});
  for (const bool cold : {false, true}) {
    fs.looks_cold = cold;
    EXPECT_LT(Amplification(tall, WholeBox(tall.shape)), 1.01);
    EXPECT_LT(Amplification(tall, {{1333, 0}, {1333, 768}}), 1.05);
    EXPECT_LT(Amplification(wide, {{0, 4096}, {100, 4096}}), 1.01);
  }
}

TEST_F(LoadTest, SmallTensorsShareTheirReads) {
  std::map<std::string, std::string> tensors;
  for (int i = 0; i < 1000; ++i) tensors[std::to_string(i)] = Random(i).Bytes(100);
  SaveBytes(tensors);
  std::map<std::string, std::string> loaded;
  StateDict state;
  for (const auto& [name, bytes] : tensors) {
    state.Add(Whole(name, {100}), DType::kU8, loaded[name].assign(100, '?').data());
  }
  fs.looks_cold = true;
  fs.reads = 0;
  Load(state, path, base);
  EXPECT_EQ(loaded, tensors);
  EXPECT_LT(fs.reads, 20);
}

TEST_F(LoadTest, ColdReadStopsAtTheEndOfItsTarget) {
  const std::string bytes = Random(1).Bytes(9 * kMiB + 5);
  SaveBytes({{"w", bytes}});
  const AlignedBuffer memory(10 * kMiB);
  StateDict state;
  state.Add(Whole("w", {std::ssize(bytes)}), DType::kU8, memory.data());
  fs.looks_cold = true;
  Load(state, path, base);
  EXPECT_TRUE(std::string_view(reinterpret_cast<char*>(memory.data()), memory.size()) ==
              bytes + std::string(memory.size() - bytes.size(), '\0'));
}

// Large loads have code paths of their own, which bypass the processor's cache.
TEST_F(LoadTest, LargeLoadsAreRightOrRefusedOnEveryPath) {
  const std::vector<Dims> shapes = {{1'500'001}, {1201, 1303}, {37, 40'009}, {5, 301, 1001}};
  for (int seed = 0; seed < 12 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    fs.looks_cold = seed % 3 == 0;
    fs.can_map = seed % 3 == 1;
    const std::vector<TestTensor> tensors = {
        MakeTensor(random, "a", DType::kU8, {random.Between(1, 999)}),
        MakeTensor(random, "b", DType::kF64, shapes[seed / 3])};
    Save(Distribute(random, tensors, 1, true)[0].dict, path, base, {.overwrite = true});
    std::vector<TestState> states = Distribute(random, tensors, 1, false);
    Load(states[0].dict, path, base);
    EXPECT_TRUE(states[0].IsAsExpected());

    const std::string bytes = Slurp(ShardsIn(path)[0]);
    // Only the first task is sure to be mapped, whatever the size of the cache's pages.
    const int64_t element = random.Between(0, fs.can_map && seed % 2 == 1 ? 100'000 : 1'400'000);
    const size_t place = bytes.find(tensors[1].bytes.substr(8 * element, 8));
    FlipBit(ShardsIn(path)[0], 8 * static_cast<int64_t>(place));
    EXPECT_TRUE(
        Says(ErrorOf([&] { Load(states[0].dict, path, base); }), ErrorKind::kCorrupt, {"'b'"}));
  }
}

TEST_F(LoadTest, ShardCutOffUnderAnOpenReaderIsAnErrorAndNoCrash) {
  SaveBytes({{"a", "small"}, {"w", Random(1).Bytes(12 * kMiB)}});
  fs.can_map = true;
  const SourcePtr source = OpenCheckpoint(path, base);
  ReadWhole(*source, "a");
  // The cut lies in the first task, which is sure to be mapped, and after the byte that it probes.
  std::filesystem::resize_file(ShardsIn(path)[0], 7 * kMiB / 4);
  Slurp(ShardsIn(path)[0]);
  std::atomic<bool> tried_mapping = false;
  fs.hook = [&](std::string_view call, const std::string&) {
    if (call == "map") tried_mapping = true;
  };
  EXPECT_TRUE(Says(ErrorOf([&] { ReadWhole(*source, "w"); }), ErrorKind::kReplaced, {"changed"}));
  EXPECT_EQ(tried_mapping.load(), HasWideCrc());
  fs.hook = nullptr;
}

TEST_F(LoadTest, ReaderOvertakenByAnOverwriteSaysReplaced) {
  SaveBytes({{"w", "old"}});
  const SourcePtr source = OpenCheckpoint(path);
  SaveBytes({{"w", "new"}});
  EXPECT_TRUE(
      Says(ErrorOf([&] { ReadWhole(*source, "w"); }), ErrorKind::kReplaced, {path, "replaced"}));
  EXPECT_TRUE(Says(ErrorOf([&] { Verify(*source); }), ErrorKind::kReplaced, {path, "replaced"}));
}

}  // namespace
}  // namespace shardkeep::testing
