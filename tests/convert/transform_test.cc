#include <fmt/core.h>

#include "ckpt/memory/cast.h"
#include "ckpt/shardkeep.h"
#include "convert/transform/cast.h"
#include "convert/transform/geometry.h"
#include "convert/transform/select.h"
#include "tests/support/files.h"
#include "tests/support/hooked_file_system.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/sanitizers.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

class TransformTest : public ::testing::Test {
 protected:
  SourcePtr Stored(const std::vector<TestTensor>& tensors,
                   const std::map<std::string, std::string>& aliases = {}) {
    std::vector<TestState> states = Distribute(random, tensors, 2, true);
    for (const auto& [name, target] : aliases) states[0].dict.AddAlias(name, target);
    RunRanks(2,
             [&](const Context& context, int rank) {
               Save(states[rank].dict, dir.path(), context, {.overwrite = true});
             },
             {.file_system = &fs});
    return OpenCheckpoint(dir.path(), {.file_system = &fs});
  }

  // Expects `source` to hold `tensors`. It is read in random cuts, into memory with random strides.
  void ExpectHolds(const SourcePtr& source, const std::vector<TestTensor>& tensors,
                   int rounds = 20) {
    ASSERT_EQ(source->tensors().size(), tensors.size());
    for (int round = 0; round < rounds; ++round) {
      std::vector<TestState> states = Distribute(random, tensors, 1, false);
      Load(states[0].dict, *source);
      ASSERT_TRUE(states[0].IsAsExpected()) << "round " << round;
    }
  }

  static TestTensor Letters(std::string name, Dims shape, std::string letters) {
    return {std::move(name), DType::kU8, std::move(shape), std::move(letters)};
  }

  TempDir dir;
  HookedFileSystem fs;
  Random random{1};
};

TEST_F(TransformTest, TransposeSwapsTwoDimensions) {
  const SourcePtr source = Stored({Letters("t", {2, 2, 3}, "abcdefghijkl")});
  ExpectHolds(Transpose(source, "t", 1, 2), {Letters("t", {2, 3, 2}, "adbecfgjhkil")});
  ExpectHolds(Transpose(source, "t", 0, 2), {Letters("t", {3, 2, 2}, "agdjbhekcifl")});
}

TEST_F(TransformTest, ReshapeKeepsTheOrder) {
  TestTensor tensor = MakeTensor(random, "t", DType::kF32, {6, 5, 14});
  const SourcePtr source = Stored({tensor});
  for (const Dims& shape : std::vector<Dims>{{420}, {21, 20}, {2, 7, 10, 3}}) {
    tensor.shape = shape;
    ExpectHolds(Reshape(source, "t", shape), {tensor});
  }
}

TEST_F(TransformTest, JoinAndInterleaveAreUndoneBySplit) {
  const std::vector<TestTensor> parts = {Letters("q", {2, 4}, "abcdefgh"),
                                         Letters("k", {2, 2}, "KLMN")};
  const SourcePtr source = Stored(parts);
  const SourcePtr joined = Join(source, {"q", "k"}, 1, "qk");
  ExpectHolds(joined, {Letters("qk", {2, 6}, "abcdKLefghMN")});
  ExpectHolds(Split(joined, "qk", 1, {{"q", 4}, {"k", 2}}), parts);
  const SourcePtr interleaved = Interleave(source, {"q", "k"}, 1, 2, "qk");
  ExpectHolds(interleaved, {Letters("qk", {2, 6}, "abKcdLefMghN")});
  ExpectHolds(Split(interleaved, "qk", 1, {{"q", 4}, {"k", 2}}, 2), parts);
}

TEST_F(TransformTest, StackIsUndoneByUnstack) {
  const std::vector<TestTensor> layers = {Letters("0", {3}, "abc"), Letters("1", {3}, "def")};
  const SourcePtr stacked = Stack(Stored(layers), {"1", "0"}, "all");
  ExpectHolds(stacked, {Letters("all", {2, 3}, "defabc")});
  ExpectHolds(Unstack(stacked, "all", {"1", "0"}), layers);
}

TEST_F(TransformTest, ShapesThatDoNotFitAreRefused) {
  const SourcePtr source = Stored({Letters("a", {2, 3}, "abcdef"), Letters("b", {3, 2}, "abcdef")});
  constexpr ErrorKind kKind = ErrorKind::kInvalidArgument;
  EXPECT_TRUE(Says(ErrorOf([&] { Join(source, {"a", "b"}, 0, "c"); }), kKind, {"'b'", "'a'"}));
  EXPECT_TRUE(Says(ErrorOf([&] { Reshape(source, "a", {5}); }), kKind, {"'a'", "[5]"}));
  EXPECT_TRUE(Says(ErrorOf([&] { Split(source, "a", 1, {{"x", 2}}); }), kKind, {"add up to 2"}));
  EXPECT_TRUE(Says(ErrorOf([&] { Transpose(source, "a", 0, 2); }), kKind, {"dimension 2"}));
  EXPECT_TRUE(Says(ErrorOf([&] { Rename(source, {{"a", "b"}}); }), kKind, {"two tensors", "'b'"}));
}

TEST_F(TransformTest, CastComposesWithOtherTransforms) {
  const TestTensor wide = MakeTensor(random, "w", DType::kF32, {301, 257});
  const TestTensor ids = MakeTensor(random, "ids", DType::kI32, {9});
  TestTensor narrow = MakeTensor(random, "w", DType::kBF16, {257, 301});
  CastElements(DType::kF32, AsBytes(wide.bytes).data(), DType::kBF16,
               AsMutableBytes(narrow.bytes).data(), ElementCount(wide.shape));
  ExpectHolds(Reshape(Cast(Stored({wide, ids}), DType::kBF16), "w", narrow.shape), {narrow, ids},
              kIsSanitized ? 4 : 20);
}

TEST_F(TransformTest, AliasesOutliveTheirTargets) {
  const SourcePtr source =
      Stored({Letters("wte", {2, 2}, "abcd")}, {{"head", "wte"}, {"tail", "wte"}});
  const SourcePtr renamed = Rename(source, {{"wte", "embedding"}});
  EXPECT_EQ(renamed->tensors()[renamed->TensorIndex("head")].alias_of, "embedding");

  const SourcePtr filtered = Filter(source, {.exclude = {"w*"}});
  EXPECT_EQ(filtered->tensors()[0].alias_of, std::nullopt);
  EXPECT_EQ(filtered->tensors()[1].alias_of, "head");
  EXPECT_EQ(ReadWhole(*filtered, "tail"), "abcd");
  EXPECT_EQ(ReadWhole(*Transpose(source, "wte"), "head"), "abcd");
}

TEST_F(TransformTest, NothingIsReadUntilItIsAskedFor) {
  const SourcePtr source = Stored({MakeTensor(random, "w", DType::kF32, {64, 64})});
  fs.bytes_read = 0;
  const SourcePtr derived = Cast(Transpose(Rename(source, {{"w", "v"}}), "v"), DType::kF16);
  EXPECT_EQ(fs.bytes_read, 0);
  EXPECT_EQ(ReadWhole(*derived, "v").size(), 2 * 64 * 64);
}

}  // namespace
}  // namespace shardkeep::testing
