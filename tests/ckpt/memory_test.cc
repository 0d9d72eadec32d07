#include <bit>
#include <cmath>

#include "ckpt/digest/crc_copy.h"
#include "ckpt/digest/digest_term.h"
#include "ckpt/memory/cast.h"
#include "ckpt/memory/numeric.h"
#include "ckpt/ops/element_comparison.h"
#include "tests/support/matchers.h"
#include "tests/support/random_tensors.h"

namespace shardkeep::testing {
namespace {

template <typename To, typename From>
std::vector<To> Casted(DType from_dtype, const std::vector<From>& from, DType to_dtype) {
  std::vector<To> to(from.size());
  CastElements(from_dtype, std::as_bytes(std::span(from)).data(), to_dtype,
               std::as_writable_bytes(std::span(to)).data(), std::ssize(from));
  return to;
}

TEST(CrcTest, MatchesThePublishedCheckValue) {
  EXPECT_EQ(Crc64(AsBytes("123456789")), 0x995dc9bbdf1939fa);
  EXPECT_EQ(PlainCrc("123456789"), 0x995dc9bbdf1939fa);
  EXPECT_EQ(CrcFromRemainder(0, 0), Crc64({}));
}

TEST(CrcTest, WideKernelChecksAndCopiesAtAnyAlignment) {
  if (!HasWideCrc()) GTEST_SKIP() << "this processor has no 256-bit carry-less multiplication";
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::string bytes = random.Bytes(random.Between(0, 3000));
    const int64_t start = random.Between(0, std::ssize(bytes));
    std::string target(4000, '?');
    std::string expected = target;
    std::vector<ByteCopy> copies;
    for (int64_t to = random.Between(0, 99); to < 1000;
         to += copies.back().size + random.Between(0, 20)) {
      const int64_t from = random.Between(0, std::ssize(bytes));
      const int64_t size = random.Between(0, std::ssize(bytes) - from);
      copies.push_back({AsBytes(bytes).data() + from, &AsMutableBytes(target)[to], size});
      bytes.copy(&expected[to], size, from);
    }
    const uint64_t crc =
        WideCrc64(AsBytes(bytes).subspan(start), PlainCrc(bytes.substr(0, start)), copies);
    FinishCopies();
    ASSERT_EQ(crc, PlainCrc(bytes));
    ASSERT_EQ(target, expected);
  }
}

TEST(DigestTest, TermsOfAnyCutGiveThePlainCrc) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const TestTensor tensor = RandomTensor(random, "t", 2000);
    TestState state;
    for (const std::vector<Box>& boxes : RandomCut(random, tensor))
      state.Add(random, tensor, boxes, true);
    uint64_t remainder = 0;
    for (const auto& [name, held] : state.dict.tensors()) {
      for (const Piece& piece : held.pieces) remainder ^= DigestTermOf(held.info, piece);
    }
    ASSERT_EQ(CrcFromRemainder(remainder, std::ssize(tensor.bytes)), PlainCrc(tensor.bytes));
  }
}

TEST(RunMapTest, CopiesAnyPartOfAnyLayout) {
  for (int seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const TestTensor tensor = RandomTensor(random, "t", 3000);
    if (tensor.bytes.empty()) continue;
    TestState from;
    TestState to;
    from.Add(random, tensor, {WholeBox(tensor.shape)}, true);
    to.Add(random, tensor, {WholeBox(tensor.shape)}, false);
    const Piece& a = from.dict.tensors().at("t").pieces[0];
    const Piece& b = to.dict.tensors().at("t").pieces[0];
    const RunMap map(tensor.dtype, tensor.shape, a.strides, b.strides);
    for (int64_t begin = 0, end = 0; begin < map.size_bytes(); begin = end) {
      end = random.Between(begin + 1, map.size_bytes());
      map.Copy({begin, end}, static_cast<std::byte*>(a.data) + map.FromOffset(begin),
               static_cast<std::byte*>(b.data) + map.ToOffset(begin));
    }
    ASSERT_TRUE(to.IsAsExpected());
  }
}

TEST(CastTest, RoundsToNearestEven) {
  const std::vector<float> values = {1 + 0x1p-8F, 1 + 0x3p-8F,     1 + 0x1.0002p-8F,
                                     -0.0F,       0x1.fffffep127F, 0x1p-133F,
                                     NAN,         -INFINITY};
  EXPECT_THAT(
      Casted<uint16_t>(DType::kF32, values, DType::kBF16),
      ::testing::ElementsAre(0x3F80, 0x3F82, 0x3F81, 0x8000, 0x7F80, 0x0001, 0x7FC0, 0xFF80));
  const std::vector<float> edges = {65519, 65520, 0x1p-25F, 0x1.02p-25F, 0x1.ffcp-15F};
  EXPECT_THAT(Casted<uint16_t>(DType::kF32, edges, DType::kF16),
              ::testing::ElementsAre(0x7BFF, 0x7C00, 0x0000, 0x0001, 0x0400));
}

TEST(CastTest, ReportsFiniteValuesThatBecomeInfinite) {
  const auto overflows = [](float value, DType dtype, int64_t count) {
    const std::vector<float> from(count, value);
    std::vector<std::byte> to(2 * count);
    return CastElements(DType::kF32, std::as_bytes(std::span(from)).data(), dtype, to.data(),
                        count);
  };
  for (const int64_t count : {1, 8}) {
    EXPECT_FALSE(overflows(65519, DType::kF16, count));
    EXPECT_TRUE(overflows(-65520, DType::kF16, count));
    EXPECT_FALSE(overflows(0x1.fefffep127F, DType::kBF16, count));
    EXPECT_TRUE(overflows(0x1.ffp127F, DType::kBF16, count));
    EXPECT_FALSE(overflows(INFINITY, DType::kF16, count) || overflows(NAN, DType::kF16, count));
  }
}

TEST(CastTest, DoublesAreRoundedOnlyOnce) {
  // If it were cast through a float, this value would become a tie and be rounded down.
  EXPECT_EQ(Casted<uint16_t>(DType::kF64, std::vector{1 + 0x1p-8 + 0x1p-40}, DType::kBF16)[0],
            0x3F81);
}

// Expects the same results from casting `from` one element at a time, which takes the scalar path,
// and all at once, which takes the vector path.
template <typename To, typename From>
void ExpectPathsAgree(DType from_dtype, const std::vector<From>& from, DType to_dtype) {
  const std::vector<To> together = Casted<To>(from_dtype, from, to_dtype);
  for (size_t i = 0; i < from.size(); ++i) {
    ASSERT_EQ(together[i], Casted<To>(from_dtype, std::vector{from[i]}, to_dtype)[0])
        << DTypeName(from_dtype) << " " << std::hex << from[i] << " to " << DTypeName(to_dtype);
  }
}

TEST(CastTest, VectorAndScalarPathsAgree) {
  std::vector<uint16_t> halves;
  std::vector<uint32_t> floats;
  for (uint32_t high = 0; high < 0x10000; ++high) {
    halves.push_back(high);
    for (const uint32_t low : {0x0000, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001})
      floats.push_back(high << 16 | low);
  }
  ExpectPathsAgree<uint16_t>(DType::kF32, floats, DType::kBF16);
  ExpectPathsAgree<uint16_t>(DType::kF32, floats, DType::kF16);
  ExpectPathsAgree<uint32_t>(DType::kF16, halves, DType::kF32);
  ExpectPathsAgree<uint32_t>(DType::kBF16, halves, DType::kF32);
  ExpectPathsAgree<uint16_t>(DType::kF16, halves, DType::kBF16);
  ExpectPathsAgree<uint16_t>(DType::kBF16, halves, DType::kF16);
}

TEST(NumericTest, NarrowFloatsHaveTheirPublishedRanges) {
  EXPECT_EQ(ValueOfBits(DType::kF8E4M3, 0x7E), 448);
  EXPECT_EQ(ValueOfBits(DType::kF8E4M3, 0x01), 0x1p-9);
  EXPECT_EQ(ValueOfBits(DType::kF8E5M2, 0xFB), -57344);
  EXPECT_EQ(ValueOfBits(DType::kF8E4M3Fnuz, 0x7F), 240);
  EXPECT_EQ(ValueOfBits(DType::kF8E5M2Fnuz, 0x7F), 57344);
  EXPECT_EQ(ValueOfBits(DType::kF8E8M0, 0x00), 0x1p-127);
  EXPECT_EQ(ValueOfBits(DType::kF6E2M3, 0x1F), 7.5);
  EXPECT_EQ(ValueOfBits(DType::kF6E3M2, 0x1F), 28);
  EXPECT_EQ(ValueOfBits(DType::kF4, 0xF), -6);
  EXPECT_TRUE(std::isnan(ValueOfBits(DType::kF8E4M3, 0xFF)));
  EXPECT_TRUE(std::isnan(ValueOfBits(DType::kF8E4M3Fnuz, 0x80)));
  EXPECT_TRUE(std::isinf(ValueOfBits(DType::kF8E5M2, 0x7C)));
}

template <typename T>
Mismatches Compared(DType dtype, const std::vector<T>& a, const std::vector<T>& b,
                    std::optional<Tolerance> tolerance) {
  return CompareElements(dtype, std::as_bytes(std::span(a)).data(), dtype,
                         std::as_bytes(std::span(b)).data(), std::ssize(a), tolerance);
}

TEST(CompareTest, BitsCountUnlessThereIsATolerance) {
  const std::vector<float> a = {0.0F, NAN, INFINITY, 100};
  const std::vector<float> b = {-0.0F, -NAN, INFINITY, 101};
  EXPECT_EQ(Compared(DType::kF32, a, b, std::nullopt).count, 3);
  EXPECT_EQ(Compared(DType::kF32, a, b, Tolerance{0.5, 0}).count, 1);
  EXPECT_EQ(Compared(DType::kF32, a, b, Tolerance{0.5, 0}).max_difference, 1);
  EXPECT_EQ(Compared(DType::kF32, a, b, Tolerance{0, 0.01}).count, 0);
  EXPECT_EQ(Compared<float>(DType::kF32, {1, NAN}, {INFINITY, 1}, Tolerance{1e30, 1}).count, 2);
}

TEST(CompareTest, LargeIntegersAreExact) {
  const Mismatches found =
      Compared<int64_t>(DType::kI64, {INT64_MAX}, {INT64_MAX - 1}, Tolerance{0.5, 0});
  EXPECT_EQ(found.count, 1);
  EXPECT_EQ(found.max_difference, 1);
}

}  // namespace
}  // namespace shardkeep::testing
