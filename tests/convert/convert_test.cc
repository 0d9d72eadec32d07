#include "convert/convert.h"

#include <filesystem>
#include <fstream>

#include <fmt/core.h>

#include "ckpt/native/format/file_names.h"
#include "ckpt/shardkeep.h"
#include "convert/check.h"
#include "convert/open_source.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

class ConvertTest : public ::testing::Test {
 protected:
  SourcePtr Stored(const std::vector<TestTensor>& tensors, const std::string& name = "source") {
    std::vector<TestState> states = Distribute(random, tensors, 3, true);
    states[0].dict.SetObject("files/config.json",
                             Value::Bytes(R"({"model_type": "gpt2", "n_head": 4})"));
    RunRanks(
        3,
        [&](const Context& context, int rank) {
          Save(states[rank].dict, dir / name, context, {.overwrite = true});
        },
        base);
    return OpenSource(dir / name, base);
  }

  TempDir dir;
  std::string out = dir / "out";
  HookedFileSystem fs;
  // The sanitizers' own memory counts as resident.
  int64_t ample = 16 * kGiB;
  Context base{.file_system = &fs, .on_note = [](const std::string&) {}};
  Random random{1};
};

TEST_F(ConvertTest, StepThatBeginsWhileItsRunIsCheckedIsLeftAlone) {
  Stored({MakeTensor(random, "w", DType::kF32, {4})}, "run/step-00000010");
  CheckOptions options;
  options.all_steps = true;
  options.on_outcome = [&](const CheckOutcome&) {
    std::filesystem::create_directory(dir / "run/step-00000020");
    const std::ofstream pending(dir / ("run/step-00000020/" + PendingName(1)));
  };
  const CheckReport report = CheckPath(dir / "run", options, base);
  EXPECT_TRUE(report.ok());
  EXPECT_EQ(report.outcomes.size(), 1);
}

TEST_F(ConvertTest, AnyTensorsSurviveAnyChainOfFormats) {
  for (int seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    random = Random(seed);
    std::vector<TestTensor> tensors;
    for (int64_t i = random.Between(1, 5); i > 0; --i) {
      tensors.push_back(
          RandomTensor(random, fmt::format("t{}", i), random.OneIn(4) ? 200'000 : 300));
    }
    std::string path = Stored(tensors)->path();
    for (const Format format :
         {Format::kHf, Format::kShardkeep, Format::kShardkeep, Format::kSafetensors}) {
      ConvertOptions options{.format = format,
                             .max_memory_bytes = ample,
                             .max_shard_bytes = random.Between(1, 5000),
                             .overwrite = true};
      if (format == Format::kShardkeep) options.layout = Layout{.dp = random.Between(1, 7)};
      const std::string next = format == Format::kSafetensors ? dir / "out.safetensors" : out;
      RunRanks(
          static_cast<int>(random.Between(1, 3)),
          [&](const Context& context, int) {
            Convert(OpenSource(path, context), next, context, options);
          },
          base);
      path = next;
      const SourcePtr result = OpenSource(path, base);
      EXPECT_TRUE(Verify(*result).ok());
      for (const TestTensor& tensor : tensors)
        EXPECT_TRUE(ReadWhole(*result, tensor.name) == tensor.bytes);
    }
  }
}

TEST_F(ConvertTest, SourceIsReadOnceHoweverItIsCut) {
  TestTensor qkv = MakeTensor(random, "h.0.attn.c_attn.weight", DType::kF32, {2048, 3072});
  // Without the exponent's highest bit, no value is too large for BF16.
  for (size_t i = 3; i < qkv.bytes.size(); i += 4) qkv.bytes[i] &= ~0x40;
  Convert(Stored({qkv}), dir / "whole", base, {.max_memory_bytes = ample});
  const SourcePtr source = OpenSource(dir / "whole", base);
  for (const std::optional<DType> dtype : {std::optional<DType>(), std::optional(DType::kBF16)}) {
    fs.looks_cold = dtype.has_value();
    fs.bytes_read = 0;
    Convert(source, out, base,
            {.dtype = dtype,
             .layout = Layout{.tp = 4, .dp = 3},
             .max_memory_bytes = ample,
             .overwrite = true});
    EXPECT_LT(fs.bytes_read, 1.05 * static_cast<double>(qkv.bytes.size()));
    EXPECT_EQ(OpenSource(out)->PlacesOf(0).size(), 36);
  }
}

TEST_F(ConvertTest, KillAtAnyCallOfAnExportLeavesOldOrNew) {
  const SourcePtr a = Stored({{"w", DType::kU8, {2}, "AA"}, {"x", DType::kU8, {1}, "A"}}, "a");
  const SourcePtr b = Stored({{"w", DType::kU8, {2}, "BB"}, {"x", DType::kU8, {1}, "B"}}, "b");
  const std::string target = out + "/model";
  using enum Format;
  for (const auto& [old, format] :
       {std::pair(kHf, kHf), {kHf, kShardkeep}, {kShardkeep, kHf}, {kSafetensors, kSafetensors}}) {
    const ConvertOptions options{
        .format = format, .max_memory_bytes = ample, .max_shard_bytes = 1, .overwrite = true};
    std::set<std::string> seen;
    for (int stop = 0; !HasFailure(); ++stop) {
      SCOPED_TRACE(fmt::format("{} to {}, call {}", FormatName(old), FormatName(format), stop));
      std::filesystem::remove_all(out);
      Convert(a, target, base, {.format = old, .max_memory_bytes = ample});
      if (old != kSafetensors) Spill(target + "/notes.txt", "mine");
      std::atomic<int> calls = 0;
      HookedFileSystem dying;
      dying.hook = [&](std::string_view, const std::string&) {
        if (calls++ >= stop) throw Error(ErrorKind::kIo, "killed");
      };
      TryRanks(1, [&](const Context& context, int) { Convert(b, target, context, options); },
               {.file_system = &dying, .on_note = base.on_note});
      const SourcePtr found = OpenSource(target, base);
      seen.insert(ReadWhole(*found, "w") + ReadWhole(*found, "x"));
      if (calls <= stop) break;

      Convert(b, target, base, options);
      EXPECT_THAT(NamesIn(out), ::testing::ElementsAre("model"));
      EXPECT_TRUE(old == kSafetensors || Slurp(target + "/notes.txt") == "mine");
    }
    EXPECT_THAT(seen, ::testing::ElementsAre("AAA", "BBB"));
  }
}

TEST_F(ConvertTest, WhatOthersWriteAtAnyCallOfAnOverwriteStays) {
  const SourcePtr source = Stored({{"w", DType::kU8, {1}, "w"}});
  const ConvertOptions options{.format = Format::kHf, .max_memory_bytes = ample, .overwrite = true};
  const std::vector<std::string> replaced = {"/state.json", "/logs/state.json", "/logs/a/latest"};
  const std::vector<std::string> added = {"/new", "/logs/new", "/logs/a/b/new", "/runs/1/new"};
  const auto publish = [&](const std::string& name, std::string_view text) {
    std::filesystem::create_directories(std::filesystem::path(out + name).parent_path());
    Spill(out + name + ".tmp", text);
    std::filesystem::rename(out + name + ".tmp", out + name);
  };
  int moment = 0;
  for (; !HasFailure(); ++moment) {
    SCOPED_TRACE(fmt::format("call {}", moment));
    std::filesystem::remove_all(out);
    Convert(source, out, base, options);
    for (const std::string& name : replaced) publish(name, "old");
    publish("/logs/a/stale", "old");
    const uint64_t logs_inode = LocalFileSystem().Stat(out + "/logs")->inode;

    int calls = 0;
    HookedFileSystem busy;
    busy.hook = [&](std::string_view, const std::string&) {
      if (calls++ != moment) return;
      std::filesystem::remove(out + "/logs/a/stale");
      for (const auto* names : {&replaced, &added}) {
        for (const std::string& name : *names) publish(name, "new");
      }
    };
    Convert(source, out, {.file_system = &busy, .threads = 1, .on_note = base.on_note}, options);
    if (calls <= moment) break;
    for (const auto* names : {&replaced, &added}) {
      for (const std::string& name : *names) EXPECT_EQ(Slurp(out + name), "new") << name;
    }
    EXPECT_EQ(LocalFileSystem().Stat(out + "/logs")->inode, logs_inode);
  }
  EXPECT_GT(moment, 50);
}

TEST_F(ConvertTest, LaterExportAtAnyCallOfAnOverwriteLeavesAWholeCheckpoint) {
  const SourcePtr a = Stored({{"w", DType::kU8, {1}, "A"}, {"x", DType::kU8, {1}, "A"}}, "a");
  const SourcePtr b = Stored({{"w", DType::kU8, {1}, "B"}, {"x", DType::kU8, {1}, "B"}}, "b");
  const ConvertOptions options{
      .format = Format::kHf, .max_memory_bytes = ample, .max_shard_bytes = 1, .overwrite = true};
  std::set<std::string> seen;
  for (int moment = 0; !HasFailure(); ++moment) {
    SCOPED_TRACE(fmt::format("call {}", moment));
    std::filesystem::remove_all(out);
    Convert(a, out, base, options);
    std::filesystem::create_directory(out + "/logs");
    Spill(out + "/logs/train.log", "mine");
    int calls = 0;
    HookedFileSystem overtaken;
    overtaken.hook = [&](std::string_view, const std::string&) {
      if (calls++ != moment) return;
      Convert(b, out, base, {.format = Format::kHf, .max_memory_bytes = ample, .overwrite = true});
    };
    TryRanks(1, [&](const Context& context, int) { Convert(a, out, context, options); },
             {.file_system = &overtaken, .threads = 1, .on_note = base.on_note});
    const SourcePtr found = OpenSource(out, base);
    EXPECT_EQ(NamesIn(out).size(), found->contents().files.size() + 1);
    seen.insert(ReadWhole(*found, "w") + ReadWhole(*found, "x"));
    EXPECT_EQ(Slurp(out + "/logs/train.log"), "mine");
    if (calls <= moment) break;
  }
  EXPECT_THAT(seen, ::testing::ElementsAre("AA", "BB"));
}

TEST_F(ConvertTest, TokenizerStaysForTheSameModelAndKeepsAnotherOut) {
  const SourcePtr source = Stored({{"w", DType::kU8, {1}, "w"}});
  ConvertOptions options{.format = Format::kHf, .max_memory_bytes = ample, .overwrite = true};
  Convert(source, out, base, options);
  Spill(out + "/tokenizer.json", "trained");
  options.config_path = dir / "other.json";
  Spill(options.config_path, R"({"use_cache": false, "model_type": "gpt2"})");
  Convert(source, out, base, options);
  EXPECT_EQ(Slurp(out + "/tokenizer.json"), "trained");

  Spill(options.config_path, R"({"model_type": "t5"})");
  EXPECT_THAT(ErrorOf([&] { Convert(source, out, base, options); }),
              IsError(ErrorKind::kAlreadyExists, "tokenizer"));
  EXPECT_EQ(Slurp(out + "/tokenizer.json"), "trained");
}

TEST_F(ConvertTest, RanksWithDifferentPlansWriteNothing) {
  const SourcePtr source = Stored({MakeTensor(random, "w", DType::kF32, {8})});
  const Error error = RanksError(
      2,
      [&](const Context& context, int rank) {
        Convert(source, out, context, {.dtype = rank == 0 ? DType::kF16 : DType::kBF16});
      },
      base);
  EXPECT_TRUE(Says(error, ErrorKind::kInvalidArgument, {"different plans"}));
  EXPECT_FALSE(std::filesystem::exists(out));
}

TEST_F(ConvertTest, RanksThatMeanDifferentCheckpointsAreRefused) {
  const std::vector<SourcePtr> own = {Stored({{"w", DType::kU8, {1}, "A"}}, "0"),
                                      Stored({{"w", DType::kU8, {1}, "B"}}, "1")};
  std::string memory = "--";
  const auto state = [&](int rank) {
    StateDict dict;
    dict.Add(Whole("w", {1}), DType::kU8, &memory[rank]);
    return dict;
  };
  const std::vector<RankBody> calls = {
      [&](const Context& c, int rank) { Save(state(rank), own[rank]->path(), c, {true}); },
      [&](const Context& c, int rank) { OpenCheckpoint(own[rank]->path(), c); },
      [&](const Context& c, int rank) { OpenSource(own[rank]->path(), c); },
      [&](const Context& c, int rank) { Verify(*own[rank], c); },
      [&](const Context& c, int rank) { Convert(own[0], own[rank]->path(), c); },
      [&](const Context& c, int rank) { Convert(own[rank], out, c); },
      [&](const Context& c, int rank) {
        StateDict dict = state(rank);
        Load(dict, *own[rank], c);
      }};
  for (const RankBody& call : calls) {
    EXPECT_TRUE(Says(RanksError(2, call, base), ErrorKind::kInvalidArgument,
                     {"/0' on rank 0", "/1' on rank 1"}));
  }
  EXPECT_EQ(memory, "--");
  for (const SourcePtr& source : own) {
    Convert(source, source->path() + ".safetensors", base, {.max_memory_bytes = ample});
  }
  const RankBody without_digests = [&](const Context& c, int rank) {
    Convert(OpenSource(own[rank]->path() + ".safetensors"), out, c);
  };
  EXPECT_TRUE(Says(RanksError(2, without_digests, base), ErrorKind::kInvalidArgument,
                   {"different checkpoints"}));
  RunRanks(2,
           [&](const Context& c, int rank) { OpenSource(dir / (rank == 0 ? "0" : ".//0/"), c); });
}

TEST_F(ConvertTest, SafetensorsFileReplacedUnderAReaderIsNoticed) {
  const std::string path = dir / "w.safetensors";
  const ConvertOptions options{.max_memory_bytes = ample, .overwrite = true};
  Convert(Stored({{"w", DType::kU8, {1}, "A"}}), path, base, options);
  const SourcePtr reader = OpenSource(path);
  Convert(Stored({{"w", DType::kU8, {1}, "B"}}), path, base, options);
  EXPECT_TRUE(Says(ErrorOf([&] { ReadWhole(*reader, "w"); }), ErrorKind::kReplaced, {path}));
}

}  // namespace
}  // namespace shardkeep::testing
