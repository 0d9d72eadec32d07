// These tests cover ways in which training states have come back wrong from other tools. Each
// element has its own value, since most of these faults keep the shape and move the values.
#include <cmath>
#include <numeric>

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

using ::testing::ElementsAre;
using Strings = std::vector<std::string>;

class ReshardingTest : public ::testing::Test {
 protected:
  using Layout = std::function<Sharding(int ranks, int rank)>;

  // Saves `arrays`, which has each rank's local array, with one byte for each element.
  void SaveFrom(const Layout& layout, const Strings& arrays) {
    const int ranks = static_cast<int>(arrays.size());
    const auto job = [&](const Context& context, int rank) {
      const Sharding sharding = layout(ranks, rank);
      ASSERT_EQ(sharding.size(), arrays[rank].size());
      StateDict state;
      state.Add(sharding, DType::kU8, arrays[rank].data());
      Save(state, path, context, {.overwrite = true});
    };
    RunRanks(ranks, job, base);
  }

  // Returns each rank's local array after a load. Elements that were not loaded are '?'.
  Strings LoadInto(const Layout& layout, int ranks) {
    Strings arrays(ranks);
    const auto job = [&](const Context& context, int rank) {
      const Sharding sharding = layout(ranks, rank);
      arrays[rank].assign(sharding.size(), '?');
      StateDict state;
      state.Add(sharding, DType::kU8, arrays[rank].data());
      Load(state, path, context);
    };
    RunRanks(ranks, job, base);
    return arrays;
  }

  SourcePtr Exported(const ConvertOptions& options = {}) {
    const std::string target = dir / (options.format ? "exported" : "exported.safetensors");
    ConvertOptions again = options;
    again.overwrite = true;
    Convert(OpenCheckpoint(path), target, base, again);
    return OpenSource(target);
  }

  // Returns the shard of `rank` when `buffer` is padded to a multiple of `ranks` and cut evenly.
  static Sharding ZeroShard(const Sharding& buffer, int ranks, int rank) {
    const int64_t each = CeilDiv(buffer.size(), ranks);
    return FlatRange(buffer, each * rank, each * (rank + 1));
  }

  TempDir dir;
  std::string path = dir / "checkpoint";
  HookedFileSystem fs;
  Context base{.file_system = &fs, .on_note = [](const std::string&) {}};
};

TEST_F(ReshardingTest, AdamStateLoadsOnAnyNumberOfRanks) {
  constexpr int64_t kElements = 38;
  const Sharding buffer = Fused(0, {Flattened(Whole("a", {5, 7})), Whole("b", {3})});
  std::map<std::string, std::vector<float>> adam;
  for (int64_t i = 0; i < kElements; ++i) {
    // BF16 would round the first master weight to 1.
    float master = 1 + 0x1p-12F * static_cast<float>(i + 1);
    float mean = 0;
    float square = 0;
    for (int step = 1; step <= 3 && i > 0; ++step) {
      const float gradient = static_cast<float>(i * step) / 7;
      mean += 0.1F * (gradient - mean);
      square += 0.001F * (gradient * gradient - square);
      master -= 1e-6F * mean / (std::sqrt(square) + 1e-8F);
    }
    adam["optimizer.master."].push_back(master);
    adam["optimizer.exp_avg."].push_back(mean);
    adam["optimizer.exp_avg_sq."].push_back(square);
  }
  for (const int ranks : {4, 1, 3, 6}) {
    const auto job = [&](const Context& context, int rank) {
      const int64_t each = CeilDiv(kElements, ranks);
      std::map<std::string, std::vector<float>> expected;
      std::map<std::string, std::vector<float>> memory;
      StateDict state;
      for (auto [prefix, values] : adam) {
        values.resize(each * ranks, -1);
        expected[prefix].assign(values.begin() + each * rank, values.begin() + each * (rank + 1));
        memory[prefix] = ranks == 4 ? expected[prefix] : std::vector<float>(each, -1);
        state.Add(Prefixed(ZeroShard(buffer, ranks, rank), prefix), DType::kF32,
                  memory[prefix].data());
      }
      state.SetObject("optimizer.step", ranks == 4 ? 3 : 0);
      if (ranks == 4) Save(state, path, context);
      Load(state, path, context);
      EXPECT_EQ(memory, expected);
      EXPECT_EQ(state.object("optimizer.step"), Value(3));
    };
    RunRanks(ranks, job, base);
  }
  const SourcePtr rounded = Exported({.dtype = DType::kBF16});
  EXPECT_EQ(LoadScalar<float>(ReadWhole(*rounded, "optimizer.master.a").data()), 1 + 0x1p-12F);
}

TEST_F(ReshardingTest, PaddingOfFlatShardsIsNotData) {
  const std::string values = "abcdefghijklmnopqrstuvwxyzABCDEFGHI123";
  for (const auto& [ranks, padded] : std::map<int, int64_t>{{2, 40}, {3, 42}, {4, 40}}) {
    const int64_t each = padded / ranks;
    const Layout layout = [each](int, int rank) {
      return FlatRange(Fused(0, {Flattened(Whole("a", {5, 7})), Whole("b", {3})}), each * rank,
                       each * (rank + 1));
    };
    Strings arrays;
    for (int rank = 0; rank < ranks; ++rank) {
      arrays.push_back((values + "????").substr(each * rank, each));
    }
    SaveFrom(layout, arrays);
    EXPECT_EQ(OpenCheckpoint(path)->contents().TensorBytes(), 38);
    EXPECT_EQ(ReadWhole(*Exported(), "a"), values.substr(0, 35));
    EXPECT_EQ(ReadWhole(*Exported(), "b"), "123");
    EXPECT_EQ(LoadInto(layout, ranks), arrays);
  }
}

TEST_F(ReshardingTest, RankMayHoldNothing) {
  const Layout layout = [](int ranks, int rank) {
    return EvenSplit(Whole("t", {5}), 0, ranks, rank);
  };
  SaveFrom(layout, {"ab", "cd", "e", ""});
  EXPECT_THAT(LoadInto(layout, 4), ElementsAre("ab", "cd", "e", ""));
  EXPECT_THAT(LoadInto(layout, 3), ElementsAre("ab", "cd", "e"));
  EXPECT_THAT(LoadInto(layout, 8), ElementsAre("a", "b", "c", "d", "e", "", "", ""));
}

TEST_F(ReshardingTest, FusedSwigluAndItsMomentsFollowTheirLogicalTensors) {
  const Layout layout = [](int ranks, int rank) {
    const Sharding mlp = Fused(0, {EvenSplit(Whole("gate", {4}), 0, ranks, rank),
                                   EvenSplit(Whole("up", {4}), 0, ranks, rank)});
    return Fused(0, {mlp, Prefixed(mlp, "exp_avg.")});
  };
  SaveFrom(layout, {"abAB0156", "cdCD2378"});
  EXPECT_THAT(LoadInto(layout, 1), ElementsAre("abcdABCD01235678"));
  EXPECT_THAT(LoadInto(layout, 4), ElementsAre("aA05", "bB16", "cC27", "dD38"));
}

TEST_F(ReshardingTest, FusedQkvIsCutByHeadsHoweverItWasStored) {
  // An attention head has one row of two weights, and one bias. The biases follow the weights in
  // the array.
  const auto layout = [](bool by_group) -> Layout {
    return [by_group](int ranks, int rank) {
      std::vector<Sharding> fused;
      for (const Dims& row : {Dims{2}, Dims{}}) {
        std::vector<Sharding> parts;
        for (const char* name : {"q", "k", "v"}) {
          Dims shape = {*name == 'q' ? 4 : 2};
          shape.insert(shape.end(), row.begin(), row.end());
          const std::string full_name = fmt::format("{}.{}", name, row.empty() ? "bias" : "weight");
          parts.push_back(EvenSplit(Whole(full_name, shape), 0, ranks, rank));
        }
        fused.push_back(Flattened(by_group ? Interleaved(0, 2 / ranks, parts) : Fused(0, parts)));
      }
      return Fused(0, fused);
    };
  };
  for (const bool by_group : {false, true}) {
    SaveFrom(layout(by_group),
             {by_group ? "aAbBkKvVcCdDlLwW01462357" : "aAbBcCdDkKlLvVwW01234567"});
    EXPECT_THAT(LoadInto(layout(!by_group), 2), ElementsAre("aAbBkKvV0146", "cCdDlLwW2357"));
    const SourcePtr exported = Exported();
    EXPECT_EQ(ReadWhole(*exported, "q.weight"), "aAbBcCdD");
    EXPECT_EQ(ReadWhole(*exported, "k.weight"), "kKlL");
    EXPECT_EQ(ReadWhole(*exported, "v.weight"), "vVwW");
  }
}

TEST_F(ReshardingTest, VocabularyPaddingIsNeitherStoredNorTouchedNorExported) {
  const Layout layout = [](int ranks, int rank) {
    return EvenSplit(Padded(Whole("embedding", {13, 1}), 0, RoundUp(13, ranks)), 0, ranks, rank);
  };
  SaveFrom(layout, {"abcdefg", "hijklm!"});
  EXPECT_THAT(LoadInto(layout, 4), ElementsAre("abcd", "efgh", "ijkl", "m???"));
  Spill(dir / "config.json", R"({"model_type": "toy", "vocab_size": 13})");
  const SourcePtr exported = Exported({.format = Format::kHf, .config_path = dir / "config.json"});
  EXPECT_THAT(exported->tensors().at(0).shape, ElementsAre(13, 1));
  EXPECT_EQ(ReadWhole(*exported, "embedding"), "abcdefghijklm");
  EXPECT_THAT(Slurp(dir / "exported/config.json"), ::testing::HasSubstr("\"vocab_size\": 13"));
}

TEST_F(ReshardingTest, TiedWeightReachesBothStagesAndIsStoredOnce) {
  const auto job = [&](const Context& context, int rank) {
    StateDict state;
    state.Add(ZeroShard(Whole("wte", {2, 3}), 2, rank), DType::kU8, rank == 0 ? "abc" : "def");
    state.AddAlias("lm_head", "wte");
    Save(state, path, context);
  };
  RunRanks(2, job, base);
  EXPECT_EQ(OpenCheckpoint(path)->contents().TensorBytes(), 6);
  const Layout stages = [](int, int rank) { return Whole(rank == 0 ? "wte" : "lm_head", {2, 3}); };
  EXPECT_THAT(LoadInto(stages, 2), ElementsAre("abcdef", "abcdef"));
}

TEST_F(ReshardingTest, Fp8KeepsItsBitsItsScaleAndItsHistory) {
  std::string patterns(256, '\0');
  std::iota(patterns.begin(), patterns.end(), '\0');
  const Value history = Value::Bytes(Random(1).Bytes(64));
  std::string bits = patterns;
  float scale = 0x1.234p-7F;
  StateDict state;
  state.Add(Whole("w", {16, 16}), DType::kF8E4M3, bits.data(), {.attributes = {{"scale", "s"}}});
  state.Add(Whole("s", {}), DType::kF32, &scale);
  state.SetObject("amax_history", history);
  Save(state, path, base);
  Convert(OpenCheckpoint(path), dir / "cut", base, {.layout = ParseLayout("dp=3")});
  for (const std::string& from : {path, dir / "cut"}) {
    std::ranges::fill(bits, '?');
    scale = 0;
    state.SetObject("amax_history");
    Load(state, from, base, {.cast = true});
    EXPECT_EQ(bits, patterns);
    EXPECT_EQ(scale, 0x1.234p-7F);
    EXPECT_EQ(state.object("amax_history"), history);
    EXPECT_EQ(OpenCheckpoint(from)->tensors().back().attributes.at("scale"), "s");
  }
}

TEST_F(ReshardingTest, ExtraStateOnOneSideOnlyIsListedAndCanBeLeftOut) {
  std::string weight = "w";
  StateDict plain;
  plain.Add(Whole("model.fc.weight", {1}), DType::kU8, weight.data());
  StateDict extra = plain;
  extra.SetObject("model.fc._extra_state", Value::Bytes("recipe"));
  extra.Add(Whole("model.norm._extra_state", {0}), DType::kU8, weight.data());
  const std::string listed = "'model.fc._extra_state', 'model.norm._extra_state'";

  Save(extra, path, base);
  weight = "?";
  EXPECT_TRUE(Says(ErrorOf([&] { Load(plain, path); }), ErrorKind::kInvalidArgument, {listed}));
  EXPECT_EQ(Load(plain, path, {}, {.strict = false}).unexpected.size(), 2);
  EXPECT_EQ(weight, "w");

  Save(plain, path, base, {.overwrite = true});
  weight = "?";
  EXPECT_TRUE(Says(ErrorOf([&] { Load(extra, path); }), ErrorKind::kNotFound, {listed}));
  EXPECT_EQ(weight, "?");
  Load(extra, path, {}, {.exclude = {"*._extra_state"}});
  EXPECT_EQ(weight, "w");
}

}  // namespace
}  // namespace shardkeep::testing
