#include <algorithm>
#include <numeric>

#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "ckpt/model/runs.h"
#include "ckpt/model/tiling.h"
#include "ckpt/model/value_codec.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"
#include "tests/support/sample.h"
#include "tests/support/thread_ranks.h"

namespace shardkeep::testing {
namespace {

using ::testing::ElementsAre;

Dims RandomShape(Random& random, int64_t least_dims) {
  Dims shape(random.Between(least_dims, 4));
  for (int64_t& extent : shape) extent = random.Between(1, 5);
  return shape;
}

// Returns what each element of the local array stands for: 1000 * tensor + its index in that
// tensor, or -1 for padding.
Dims Meaning(const Sharding& sharding) {
  Dims local(sharding.size(), -1);
  StateDict state;
  state.Add(sharding, DType::kI64, local.data());
  for (const auto& [name, tensor] : state.tensors()) {
    for (const Piece& piece : tensor.pieces) {
      for (int64_t i = 0; i < ElementCount(piece.box.shape); ++i) {
        const Dims position = FlatRangeBoxes(piece.box, {i, i + 1})[0].offset;
        int64_t& element =
            static_cast<int64_t*>(piece.data)[Distance(piece.box.offset, position, piece.strides)];
        EXPECT_EQ(element, -1);
        element = 1000 * std::stoll(name) + FlatIndex(WholeBox(tensor.info.shape), position);
      }
    }
  }
  return local;
}

TEST(BoxTest, FlatRangeIsFewBoxesInOrder) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Dims shape = RandomShape(random, 1);
    const Box box{Dims(shape.size(), 7), shape};
    const int64_t begin = random.Between(0, ElementCount(shape));
    const Range range{begin, random.Between(begin, ElementCount(shape))};
    const std::vector<Box> boxes = FlatRangeBoxes(box, range);
    ASSERT_LE(boxes.size(), 2 * shape.size() - 1);
    int64_t next = range.begin;
    for (const Box& part : boxes) {
      ASSERT_EQ(Intersect(part, box), part);
      ASSERT_TRUE(IsContiguousIn(part, box));
      ASSERT_EQ(FlatIndex(box, part.offset), next);
      next += ElementCount(part.shape);
    }
    ASSERT_EQ(next, range.end);
  }
}

TEST(TilingTest, TilesFollowEachOtherInWholeBytes) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto dtype = static_cast<DType>(random.Between(0, kDTypeCount - 1));
    const TensorInfo tensor{"t", dtype, RandomShape(random, 0)};
    if (ElementCount(tensor.shape) % ElementsPerPack(dtype) != 0) continue;
    const int64_t max_bytes = random.Between(8, 100);
    const Box whole = WholeBox(tensor.shape);
    const Tiling tiles(whole, dtype, max_bytes);
    int64_t next = 0;
    for (int64_t i = 0; i < tiles.size(); ++i) {
      CheckBox(tensor, tiles[i]);
      ASSERT_TRUE(IsContiguousIn(tiles[i], whole));
      ASSERT_EQ(FlatIndex(whole, tiles[i].offset), next);
      next += ElementCount(tiles[i].shape);
      ASSERT_TRUE(ElementsPerPack(dtype) > 1 ||
                  ByteCount(dtype, ElementCount(tiles[i].shape)) <= max_bytes);
    }
    ASSERT_EQ(next, ElementCount(tensor.shape));
  }
}

TEST(RunsTest, HoldsAnyAscendingSequence) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Dims values = {random.Between(1, 3)};
    while (!random.OneIn(20)) values.push_back(values.back() + random.Between(2, 3));
    const Runs runs(Runs::Of(values).runs());
    ASSERT_EQ(runs.size(), std::ssize(values));
    ASSERT_TRUE(runs.IsStrictlyAscending());
    for (int64_t i = 0; i < runs.size(); ++i) ASSERT_EQ(runs[i], values[i]);
    for (int64_t value = 0; value < values.back() + 3; ++value) {
      ASSERT_EQ(runs.Floor(value), std::ranges::upper_bound(values, value) - values.begin() - 1);
    }
  }
}

TEST(ShardingTest, EvenSplitCutsAsTorchChunk) {
  const auto chunk = [](int index) { return Meaning(EvenSplit(Whole("0", {5}), 0, 4, index)); };
  EXPECT_THAT(chunk(1), ElementsAre(2, 3));
  EXPECT_THAT(chunk(2), ElementsAre(4));
  EXPECT_THAT(chunk(3), ElementsAre());
  EXPECT_THAT(Meaning(UnevenSplit(Whole("0", {2, 4}), 1, {1, 3}, 1)),
              ElementsAre(1, 2, 3, 5, 6, 7));
}

TEST(ShardingTest, InterleavedQkvKeepsGroupsTogether) {
  const Sharding qkv = Interleaved(0, 2, {Whole("1", {4}), Whole("2", {2}), Whole("3", {2})});
  EXPECT_THAT(Meaning(EvenSplit(qkv, 0, 2, 0)), ElementsAre(1000, 1001, 2000, 3000));
  EXPECT_THAT(Meaning(EvenSplit(qkv, 0, 2, 1)), ElementsAre(1002, 1003, 2001, 3001));
}

TEST(ShardingTest, FlatRangePastTheEndIsPadding) {
  const Sharding bucket = Fused(0, {Flattened(Whole("1", {5, 7})), Whole("2", {3})});
  EXPECT_THAT(Meaning(FlatRange(bucket, 33, 40)),
              ElementsAre(1033, 1034, 2000, 2001, 2002, -1, -1));
}

// A dense array on which the helpers' operations are done element by element.
struct Dense {
  Dims shape;
  Dims values;

  template <typename Function>
  static Dense From(const Dims& shape, Function value_at) {
    Dense dense{shape, {}};
    for (int64_t i = 0; i < ElementCount(shape); ++i) {
      dense.values.push_back(value_at(FlatRangeBoxes(WholeBox(shape), {i, i + 1})[0].offset));
    }
    return dense;
  }

  int64_t At(const Dims& position) const {
    const bool inside = FitsIn({position, Dims(shape.size(), 1)}, shape);
    return inside ? values[FlatIndex(WholeBox(shape), position)] : -1;
  }
};

void ApplyRandomHelper(Random& random, int step, Sharding& sharding, Dense& dense) {
  const int dim = static_cast<int>(random.Between(0, std::ssize(dense.shape) - 1));
  const int other = static_cast<int>(random.Between(0, std::ssize(dense.shape) - 1));
  const int64_t begin = random.Between(0, dense.shape[dim] / 2);
  Dims shape = dense.shape;
  switch (random.Between(0, 4)) {
    case 0:
      shape[dim] = random.Between((shape[dim] - begin) / 2, shape[dim] - begin);
      sharding = Narrow(sharding, dim, begin, begin + shape[dim]);
      dense = Dense::From(shape, [&](Dims at) {
        at[dim] += begin;
        return dense.At(at);
      });
      break;
    case 1:
      std::swap(shape[dim], shape[other]);
      sharding = Transposed(sharding, dim, other);
      dense = Dense::From(shape, [&](Dims at) {
        std::swap(at[dim], at[other]);
        return dense.At(at);
      });
      break;
    case 2:
      sharding = Padded(sharding, dim, ++shape[dim]);
      dense = Dense::From(shape, [&](const Dims& at) { return dense.At(at); });
      break;
    case 3: {
      Dims front = shape;
      front[dim] = 2;
      shape[dim] += 2;
      sharding = Fused(dim, {Whole(std::to_string(100 * step), front), sharding});
      dense = Dense::From(shape, [&](Dims at) {
        if (at[dim] < 2) return int64_t{100'000} * step + FlatIndex(WholeBox(front), at);
        at[dim] -= 2;
        return dense.At(at);
      });
      break;
    }
    default:
      sharding = Flattened(sharding);
      dense.shape = {std::ssize(dense.values)};
  }
}

TEST(ShardingTest, HelpersComposeLikeOperationsOnAnArray) {
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Dims shape = RandomShape(random, 1);
    Sharding sharding = Whole("0", shape);
    Dense dense =
        Dense::From(shape, [&](const Dims& at) { return FlatIndex(WholeBox(shape), at); });
    for (int step = 1; step <= 6; ++step) ApplyRandomHelper(random, step, sharding, dense);
    ASSERT_EQ(sharding.local_shape, dense.shape);
    ASSERT_EQ(Meaning(sharding), dense.values);
  }
}

TEST(StateDictTest, CopiesShareTheirTensorsUntilOneChanges) {
  char byte = 0;
  StateDict state;
  state.Add(EvenSplit(Whole("a", {2}), 0, 2, 0), DType::kU8, &byte);
  StateDict copy = state;
  EXPECT_EQ(&copy.tensors(), &state.tensors());

  state.Add(EvenSplit(Whole("a", {2}), 0, 2, 1), DType::kU8, static_cast<const void*>(&byte));
  copy.Add(Whole("b", {1}), DType::kU8, &byte);
  EXPECT_EQ(state.tensors().size(), 1);
  EXPECT_EQ(state.tensors().at("a").pieces.size(), 2);
  EXPECT_EQ(copy.tensors().at("a").pieces.size(), 1);
  EXPECT_FALSE(copy.tensors().at("a").read_only);
}

TEST(StateDictTest, RefusesDescriptionsThatCannotBeRight) {
  std::string memory(64, '\0');
  StateDict state;
  const auto error_of = [&](const Sharding& sharding, DType dtype) {
    return ErrorOf([&] { state.Add(sharding, dtype, memory.data()); });
  };
  state.Add(Whole("w", {4}), DType::kF32, memory.data());
  constexpr ErrorKind kKind = ErrorKind::kInvalidArgument;
  EXPECT_TRUE(Says(error_of(Whole("w", {5}), DType::kF32), kKind, {"'w'", "F32 [4]", "F32 [5]"}));
  EXPECT_TRUE(Says(error_of(EvenSplit(Whole("p", {2, 6}), 1, 2, 1), DType::kF4), kKind,
                   {"'p'", "splits a byte"}));
  EXPECT_TRUE(
      Says(error_of(Transposed(Whole("p", {2, 6})), DType::kF4), kKind, {"'p'", "split a byte"}));
  EXPECT_TRUE(Says(ErrorOf([] { Slice("s", {4}, {{3}, {2}}); }), kKind, {"'s'", "[4]"}));
  EXPECT_TRUE(
      Says(ErrorOf([] { Whole("big", {int64_t{1} << 40, int64_t{1} << 40}); }), kKind, {"2^56"}));
  EXPECT_TRUE(Says(ErrorOf([] { Whole("\xFF", {1}); }), kKind, {"UTF-8"}));
  EXPECT_TRUE(Says(ErrorOf([&] { state.AddAlias("w", "v"); }), kKind, {"taken"}));
}

TEST(ValueTest, EncodingKeepsKindsAndBits) {
  for (const auto& [name, value] : SampleObjects())
    EXPECT_EQ(DecodeValue(EncodeValue(value)), value) << name;
  EXPECT_NE(Value(1), Value(1.0));
  EXPECT_NE(Value(1), Value(true));
  EXPECT_NE(Value(0.0), Value(-0.0));
  EXPECT_NE(Value::List({1}), Value::Tuple({1}));
  EXPECT_NE(Value("a"), Value::Bytes("a"));
  EXPECT_EQ(DecodeValue(EncodeValue(UINT64_MAX)).AsUnsigned(), UINT64_MAX);
  EXPECT_THROW(Value(-1).AsUnsigned(), Error);
}

TEST(ValueTest, NestingIsBoundedBothWays) {
  Value deep;
  for (int depth = 0; depth < kMaxValueDepth; ++depth) deep = Value::List({deep});
  std::string bytes = EncodeValue(deep);
  EXPECT_EQ(DecodeValue(bytes), deep);
  EXPECT_THROW(EncodeValue(Value::List({deep})), Error);
  bytes.insert(1, bytes.substr(1, 9));
  EXPECT_TRUE(Says(ErrorOf([&] { DecodeValue(bytes); }), ErrorKind::kCorrupt, {"too deep"}));
}

TEST(ValueTest, LengthsAreCheckedBeforeAllocating) {
  std::string bytes = "\1\5";
  AppendScalar(bytes, uint64_t{1} << 50);
  EXPECT_TRUE(Says(ErrorOf([&] { DecodeValue(bytes); }), ErrorKind::kCorrupt, {"length exceeds"}));
}

TEST(TextTest, NamesCannotSteerATerminal) {
  const std::string reversing = {'\xE2', '\x80', '\xAE'};
  EXPECT_EQ(Printable(reversing + "€"), R"(\xe2\x80\xae€)");
  EXPECT_EQ(Printable("a\x1b[2J\n\xC2\x9B\xFF größe"), R"(a\x1b[2J\x0a\xc2\x9b\xff größe)");
}

}  // namespace
}  // namespace shardkeep::testing
