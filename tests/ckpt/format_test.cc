#include <filesystem>

#include <fmt/core.h>

#include "ckpt/hash.h"
#include "ckpt/native/format/manifest.h"
#include "ckpt/shardkeep.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/sample.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

std::string SamplePath(uint32_t version) { return DataPath(fmt::format("format-v{}", version)); }

void ExpectSample(const std::string& path) {
  EXPECT_TRUE(Verify(path).ok());
  const std::vector<TestTensor> tensors = SampleTensors();
  const SourcePtr source = OpenCheckpoint(path);
  ASSERT_EQ(source->tensors().size(), tensors.size() + 4);
  for (const TestTensor& tensor : tensors) {
    const TensorInfo& info = source->tensors()[source->TensorIndex(tensor.name)];
    EXPECT_EQ(FormatType(info), FormatType({tensor.name, tensor.dtype, tensor.shape}));
    EXPECT_EQ(info.digest, PlainCrc(tensor.bytes));
    EXPECT_EQ(ReadWhole(*source, tensor.name), tensor.bytes) << tensor.name;
    // The dtypes are compared by name, so that renumbering them cannot go unnoticed.
    EXPECT_TRUE(!tensor.name.starts_with("dtype.") ||
                tensor.name.substr(6) == DTypeName(info.dtype));
  }
  EXPECT_EQ(ReadWhole(*source, "tied"), tensors[0].bytes);
  EXPECT_EQ(source->tensors()[source->TensorIndex("dtype.F8_E4M3")].attributes.at("scale"),
            "scalar");
  for (const auto& [name, value] : SampleObjects())
    EXPECT_EQ(source->ReadObject(name), value) << name;
  RunRanks(3, [&](const Context& context, int rank) {
    int noise = -1;
    StateDict state;
    state.Add(Whole("noise", {}), DType::kI32, &noise, {.per_rank = true});
    state.SetPerRankObject("rng");
    Load(state, path, context);
    EXPECT_EQ(noise, rank);
    EXPECT_EQ(state.object("rng").AsInt(), rank);
  });
}

// Returns the manifest `bytes` with a checksum that matches, as a faulty or a later writer would
// leave it.
std::string Resealed(std::string bytes) {
  bytes.resize(bytes.size() - 8);
  AppendScalar(bytes, PlainCrc(bytes));
  return bytes;
}

class FormatTest : public ::testing::Test {
 protected:
  void SetUp() override { std::filesystem::copy(SamplePath(kFormatVersion), path); }

  TempDir dir;
  std::string path = dir / "copy";
  std::string manifest_path = path + "/manifest";
};

TEST_F(FormatTest, EveryReleasedVersionLoads) {
  for (uint32_t version = 1; version <= kFormatVersion; ++version)
    ExpectSample(SamplePath(version));
}

TEST_F(FormatTest, TodaysWriterGivesTheSameContents) {
  WriteSample(dir / "new");
  ExpectSample(dir / "new");
}

TEST_F(FormatTest, ManifestIsEncodedAsItsVersionWasReleased) {
  const std::string bytes = Slurp(manifest_path);
  EXPECT_TRUE(EncodeManifest(DecodeManifest(bytes, manifest_path)) == bytes);
}

TEST_F(FormatTest, LaterVersionsAndFeaturesAreRefusedButExtensionsAreNot) {
  const std::string bytes = Slurp(manifest_path);
  Spill(manifest_path, Resealed(std::string(bytes).replace(8, 1, "\x09")));
  EXPECT_TRUE(Says(ErrorOf([&] { Verify(path); }), ErrorKind::kUnsupported, {"version 9", "is 1"}));
  Spill(manifest_path, Resealed(std::string(bytes).replace(12, 1, "\x04")));
  EXPECT_TRUE(Says(ErrorOf([&] { Verify(path); }), ErrorKind::kUnsupported, {"features (0x4)"}));

  Manifest manifest = DecodeManifest(bytes, manifest_path);
  manifest.extensions["later"] = "anything";
  Spill(manifest_path, EncodeManifest(manifest));
  ExpectSample(path);
}

TEST_F(FormatTest, VerifyRecomputesDigests) {
  Manifest manifest = DecodeManifest(Slurp(manifest_path), manifest_path);
  manifest.catalog.tensors[manifest.catalog.IndexOf("flat")].digest = 1;
  Spill(manifest_path, EncodeManifest(manifest));
  const VerifyReport report = Verify(path);
  ASSERT_EQ(report.damage.size(), 1);
  EXPECT_EQ(report.damage[0].name, "flat");
  EXPECT_TRUE(
      Says(ErrorOf([&] { HashTensors(*OpenCheckpoint(path)); }), ErrorKind::kCorrupt, {"'flat'"}));
}

TEST_F(FormatTest, NonsenseUnderAValidChecksumIsAnErrorAndNoCrash) {
  const std::string bytes = Slurp(manifest_path);
  HookedFileSystem fs;
  fs.real_direct = false;
  const Context context{.file_system = &fs, .threads = 1};
  int refused = 0;
  for (int seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    std::string changed = bytes;
    changed[random.Between(24, std::ssize(bytes) - 9)] ^=
        static_cast<char>(1 << random.Between(0, 7));
    std::filesystem::remove(manifest_path);
    Spill(manifest_path, Resealed(changed));
    if (!Verify(path, context).ok()) {
      ++refused;
      continue;
    }
    // A checkpoint that passes Verify must also be readable.
    HashTensors(*OpenCheckpoint(path, context), context);
  }
  EXPECT_GT(refused, 2000);
}

}  // namespace
}  // namespace shardkeep::testing
