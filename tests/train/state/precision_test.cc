#include <bit>

#include <fmt/core.h>

#include "convert/convert.h"
#include "convert/open_source.h"
#include "convert/transform/geometry.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/state/stored_state.h"
#include "train/state/starting_point.h"

namespace shardkeep::testing {
namespace {

using train::InPrecision;
using train::MasterWeights;
using train::Precision;

constexpr Precision kFull = {DType::kF32, MasterWeights::kNone};
constexpr Precision kAlone = {DType::kBF16, MasterWeights::kNone};
constexpr Precision kStored = {DType::kBF16, MasterWeights::kStored};
constexpr Precision kRemainders = {DType::kBF16, MasterWeights::kRemainders};

class PrecisionTest : public StoredStateTest {
 protected:
  static TestTensor Words(std::string name, const std::vector<uint32_t>& bits) {
    return TensorOf(std::move(name), DType::kF32, {2, 3}, bits);
  }
  static TestTensor Halves(std::string name, DType dtype, const std::vector<uint16_t>& bits) {
    return TensorOf(std::move(name), dtype, {2, 3}, bits);
  }
  static TestTensor Widened(std::string name, const TestTensor& halves) {
    TestTensor wide{std::move(name), DType::kF32, halves.shape};
    for (size_t i = 0; i < halves.bytes.size(); i += 2)
      wide.bytes += std::string(2, '\0') + halves.bytes.substr(i, 2);
    return wide;
  }

  // The third and fourth values are ties, which a cast and a split round differently.
  const std::vector<uint32_t> bits = {0x3F800000, 0x3F807FFF, 0x3F808000,
                                      0xBF808000, 0x3DCCCCCD, 0x3FFFFFFF};
  const TestTensor full = Words("model.w", bits);
  const TestTensor master = Words("optimizer.master.w", bits);
  const TestTensor even =
      Halves("model.w", DType::kBF16, {0x3F80, 0x3F80, 0x3F80, 0xBF80, 0x3DCD, 0x4000});
  const TestTensor away =
      Halves("model.w", DType::kBF16, {0x3F80, 0x3F80, 0x3F81, 0xBF81, 0x3DCD, 0x4000});
  const TestTensor remainder =
      Halves("optimizer.remainder.w", DType::kI16, {0, 0x7FFF, 0x8000, 0x8000, 0xCCCD, 0xFFFF});
  const TestTensor zeros = Halves("optimizer.remainder.w", DType::kI16, {0, 0, 0, 0, 0, 0});
};

TEST_F(PrecisionTest, EveryExactFormGivesEveryOther) {
  const TestTensor stale = Halves("model.w", DType::kF16, {1, 2, 3, 4, 5, 6});
  const std::vector<std::vector<TestTensor>> forms = {{full},
                                                      {even, master},
                                                      {stale, master},
                                                      {Widened("model.w", even), master},
                                                      {away, remainder}};
  for (size_t i = 0; i < forms.size(); ++i) {
    SCOPED_TRACE(fmt::format("form {}", i));
    const SourcePtr state = Stored(forms[i]);
    const TestTensor& rounded = i + 1 == forms.size() ? away : even;
    ExpectHolds(InPrecision(state, kFull), {full});
    ExpectHolds(InPrecision(state, {DType::kF32, MasterWeights::kRemainders}), {full});
    ExpectHolds(InPrecision(state, kAlone), {rounded});
    ExpectHolds(InPrecision(state, kStored), {rounded, master});
    ExpectHolds(InPrecision(state, kRemainders), {away, remainder});
  }
}

TEST_F(PrecisionTest, WeightsWithoutMastersAreTheirOwn) {
  const SourcePtr state = Stored({even});
  ExpectHolds(InPrecision(state, kFull), {Widened("model.w", even)});
  ExpectHolds(InPrecision(state, kStored), {even, Widened("optimizer.master.w", even)});
  ExpectHolds(InPrecision(state, kRemainders), {even, zeros});

  // 1 + 2^-8 is a tie, and 1 + 2^-10 needs the remainder.
  const SourcePtr half = Stored({Halves("model.w", DType::kF16, {0x3C04, 0x3C01, 0, 0, 0, 0})});
  ExpectHolds(InPrecision(half, kRemainders),
              {Halves("model.w", DType::kBF16, {0x3F81, 0x3F80, 0, 0, 0, 0}),
               Halves("optimizer.remainder.w", DType::kI16, {0x8000, 0x2000, 0, 0, 0, 0})});
}

TEST_F(PrecisionTest, FrozenWeightMayLackItsMaster) {
  const auto frozen = [](TestTensor tensor) {
    tensor.name += "frozen";
    return tensor;
  };
  ExpectHolds(InPrecision(Stored({even, master, frozen(even)}), kRemainders),
              {away, remainder, frozen(even), frozen(zeros)});
  ExpectHolds(InPrecision(Stored({away, remainder, frozen(even)}), kFull),
              {full, frozen(Widened("model.w", even))});
}

TEST_F(PrecisionTest, MomentsAndMastersBecomeF32AndObjectsStay) {
  std::vector<double> doubles(bits.size());
  std::ranges::transform(bits, doubles.begin(), [](uint32_t x) { return std::bit_cast<float>(x); });
  TestTensor moment = even;
  moment.name = "optimizer.exp_avg.w";
  const SourcePtr state =
      InPrecision(Stored({even, moment, TensorOf(master.name, DType::kF64, {2, 3}, doubles)},
                         {{"optimizer.step", 12}}),
                  kRemainders);
  ExpectHolds(state, {away, remainder, Widened(moment.name, moment)});
  EXPECT_EQ(state->ReadObject("optimizer.step"), Value(12));
}

TEST_F(PrecisionTest, AnyBitsSurviveSplitAndJoinInSmallBuffers) {
  const TestTensor weight = MakeTensor(random, "model.w", DType::kF32, {401, 503});
  for (const SourcePtr& state : {Stored({weight}), Transpose(Stored({weight}), "model.w")}) {
    const SourcePtr back = InPrecision(InPrecision(state, kRemainders), kFull);
    std::string bytes(weight.bytes.size(), '\0');
    const TensorRead read{0, DensePiece(WholeBox(back->tensors()[0].shape), bytes.data())};
    int64_t left = -1;
    back->Read({&read, 1}, {.threads = 2,
                            .buffer_bytes = 256 * kKiB,
                            .progress = [&](int64_t done, int64_t total) { left = total - done; }});
    EXPECT_TRUE(bytes == ReadWhole(*state, "model.w"));
    EXPECT_EQ(left, 0);
  }
}

TEST_F(PrecisionTest, RemainderBesideOtherWeightsIsRefused) {
  const SourcePtr state = Stored({full, remainder});
  EXPECT_TRUE(Says(ErrorOf([&] { InPrecision(state, kFull); }), ErrorKind::kInvalidArgument,
                   {state->path(), "'optimizer.remainder.w'", "'model.w', which is F32"}));
}

TEST_F(PrecisionTest, ForeignChecksumCoversWhatWasNotAskedFor) {
  const TestTensor weight = MakeTensor(random, "model.w", DType::kF32, {64, 1024});
  const std::string path = dir / "state.pt";
  Convert(Stored({weight}), path);
  FlipBit(path, 8 * static_cast<int64_t>(Slurp(path).find(weight.bytes) + weight.bytes.size() - 1));
  const SourcePtr state = InPrecision(OpenSource(path), kRemainders);
  std::vector<uint16_t> row(1024);
  const TensorRead read{0, DensePiece({{0, 0}, {1, 1024}}, row.data())};
  state->Read({&read, 1}, {.is_spot_check = true});
  EXPECT_NO_THROW(state->FinishReads());
  state->Read({&read, 1});
  EXPECT_TRUE(Says(ErrorOf([&] { state->FinishReads(); }), ErrorKind::kCorrupt, {path}));
}

}  // namespace
}  // namespace shardkeep::testing
