// These tests cover what the CUDA back end has beyond the operations in tests/train/ops/.
#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>

#include <gmock/gmock.h>

#include "tests/cuda/gpus.h"
#include "tests/support/matchers.h"
#include "tests/support/thread_ranks.h"
#include "tests/train/ops/comparison.h"
#include "train/loop/open_device.h"

namespace shardkeep::train {
namespace {

using ::testing::ElementsAre;
using testing::Emulator;
using ::testing::HasSubstr;
using testing::IsError;
using testing::OpenGpu;
using ::testing::StartsWith;
using CudaDeviceTest = testing::CudaTest;
using EmulatorDeviceTest = testing::EmulatorTest;

TEST_F(CudaDeviceTest, MemoryIsZeroedAndAligned) {
  const auto device = OpenGpu();
  for (const int64_t size : {0, 300, 300}) {
    const Matrix bytes = Matrix::Dense(device->Allocate(size), DType::kU8, 1, size);
    ASSERT_TRUE(bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(bytes.data) % 256, 0);
    std::vector<char> values(size, 1);
    device->WaitFor(device->Download(bytes, values.data()));
    EXPECT_EQ(std::ranges::count(values, 0), size);
    device->Upload(std::vector<char>(size, 1).data(), bytes);
    device->Free(bytes.data, size);
  }
  EXPECT_THROW(device->Allocate(int64_t{1} << 50), std::bad_alloc);
  Bench bench(*device, DType::kF32);
  const Operand x = bench.Random(1, 3);
  bench.ops().DropAndAdd(x, {}, {}, {}, x);
  bench.Expect("a kernel after the failure", x, x.host, 0);
}

TEST_F(CudaDeviceTest, TransfersMayBeLongerThanThePinnedRing) {
  const auto device = OpenGpu();
  Bench bench(*device, DType::kF32);
  std::vector<int64_t> values(9'000'001);
  std::iota(values.begin(), values.end(), 1);
  EXPECT_TRUE(bench.Elements<int64_t>(bench.Vector(DType::kI64, values)) == values);
}

TEST_F(CudaDeviceTest, Tf32RoundsTheFactorsOnlyWhenAskedFor) {
  const auto error_with = [](bool tf32) {
    const auto device = OpenGpu({.tf32 = tf32});
    Bench bench(*device, DType::kF32, Bench::Layout::kAligned);
    constexpr int64_t kSize = 128;
    Table identity{kSize, kSize};
    for (int64_t i = 0; i < kSize; ++i) identity(i, i) = 1;
    const Operand a = bench.Random(kSize, kSize);
    const Operand out = bench.Output(kSize, kSize);
    bench.ops().MatMul({a, bench.Place(identity)}, out);
    const Table found = bench.Fetch(out);
    return std::transform_reduce(
        found.values.begin(), found.values.end(), a.host.values.begin(), 0.0,
        [](double x, double y) { return std::max(x, y); },
        [](double x, double y) { return std::abs(x - y); });
  };
  EXPECT_EQ(error_with(false), 0);
  EXPECT_THAT(error_with(true), ::testing::AllOf(::testing::Gt(0), ::testing::Lt(0x1p-10)));
}

TEST_F(EmulatorDeviceTest, ProductsThatCublasRefusesRunInAKernel) {
  std::vector<std::string> notes;
  const auto device = OpenGpu({.on_note = [&](const std::string& note) { notes.push_back(note); }});
  const auto product = [&](bool has_algorithms, int64_t rows, bool turn_a, bool turn_b) {
    Emulator()->Set({.blas_has_algorithms = has_algorithms});
    Bench bench(*device, DType::kF32);
    const Operand a = turn_a ? bench.Random(5, rows) : bench.Random(rows, 5);
    const Operand b = turn_b ? bench.Random(67, 5) : bench.Random(5, 67);
    const Operand bias = bench.Random(1, 67);
    const Operand out = bench.Output(rows, 67);
    Emulator()->TakeCounts();
    bench.ops().MatMul({a, b, turn_a, turn_b, bias}, out);
    bench.ops().MatMul({a, b, turn_a, turn_b, {}, true}, out);
    EXPECT_EQ(Emulator()->TakeCounts().blas_calls, has_algorithms ? 2 : 0);
    Table expected{rows, 67};
    for (int64_t i = 0; i < rows * 67; ++i) {
      expected.values[i] = bias(0, i % 67);
      for (int64_t k = 0; k < 5; ++k) {
        expected.values[i] +=
            2 * (turn_a ? a(k, i / 67) : a(i / 67, k)) * (turn_b ? b(i % 67, k) : b(k, i % 67));
      }
    }
    bench.Expect("out", out, expected, 4);
  };
  product(true, 3, false, false);
  for (int form = 0; form < 4; ++form) product(false, 70, form % 2 == 1, form / 2 == 1);

  Bench bench(*device, DType::kF32, Bench::Layout::kAligned);
  for (int i = 0; i < 2; ++i)
    bench.ops().MatMul({bench.Random(8, 16), bench.Random(16, 24)}, bench.Output(8, 24));
  EXPECT_THAT(notes,
              ElementsAre(HasSubstr("no algorithm for a F32 product of 8 x 16 and 16 x 24")));
}

// Expects `answers` to change no bit of a product with a bias, and the library to compute it with
// `calls` calls at first and one after that. Returns the notes.
std::vector<std::string> ExpectSameBiasedProduct(const emulator::Settings& answers, int calls) {
  std::vector<std::string> notes;
  const auto device = OpenGpu({.on_note = [&](const std::string& note) { notes.push_back(note); }});
  Bench bench(*device, DType::kBF16, Bench::Layout::kAligned);
  const Product product{
      .a = bench.Random(8, 16), .b = bench.Random(16, 27), .bias = bench.Random(1, 27)};
  const auto compute = [&](Device& on) {
    Bench outputs(on, DType::kBF16, Bench::Layout::kAligned);
    const Operand out = outputs.Output(8, 27);
    on.ops().MatMul(product, out);
    return outputs.Fetch(out).values;
  };
  bench.Fetch(product.bias);  // This runs the uploads, which the other device's stream needs.
  Emulator()->Set({});
  const std::vector<double> fused = compute(*OpenGpu());
  Emulator()->Set(answers);
  Emulator()->TakeCounts();
  for (const int expected_calls : {calls, 1}) {
    EXPECT_EQ(compute(*device), fused);
    EXPECT_EQ(Emulator()->TakeCounts().blas_calls, expected_calls);
  }
  return notes;
}

TEST_F(EmulatorDeviceTest, ProductWhoseEpilogueIsRefusedOrFailsRunsWithoutIt) {
  using enum emulator::BlasAnswer;
  using ::testing::IsEmpty;
  EXPECT_THAT(ExpectSameBiasedProduct({.blas_heuristic_with_epilogue = kRefusal}, 1), IsEmpty());
  EXPECT_THAT(ExpectSameBiasedProduct({.blas_heuristic_with_epilogue = kFailure}, 1), IsEmpty());
  EXPECT_THAT(ExpectSameBiasedProduct({.blas_product_with_epilogue = kRefusal}, 2), IsEmpty());
  EXPECT_THAT(ExpectSameBiasedProduct({.blas_product_with_epilogue = kFailure}, 2),
              ElementsAre(HasSubstr("The bias is added separately")));
}

TEST_F(EmulatorDeviceTest, ProductWithoutAnEpilogueRunsInAKernelIfRefusedButNotIfItFails) {
  const auto device = OpenGpu();
  Bench bench(*device, DType::kF32);
  const Operand a = bench.Random(3, 1);
  const Operand one = bench.Place({1, 1, {1}});
  const Operand out = bench.Output(3, 1);
  Emulator()->Set({.blas_product_without_epilogue = emulator::BlasAnswer::kFailure});
  EXPECT_THAT(testing::ErrorOf([&] { bench.ops().MatMul({a, one}, out); }),
              IsError(ErrorKind::kDevice, "cuBLASLt failed while starting a product"));
  Emulator()->Set({.blas_product_without_epilogue = emulator::BlasAnswer::kRefusal});
  bench.ops().MatMul({a, one}, out);
  bench.Expect("out", out, a.host, 0);
}

// Returns the output of attention in BF16 over heads of `head_size`.
Table AttendOn(Device& device, int64_t head_size, Bench::Layout layout) {
  Bench bench(device, DType::kBF16, layout);
  const Operand out = bench.Output(20, head_size);
  bench.ops().Attend({.q = bench.Random(20, head_size),
                      .k = bench.Random(20, head_size),
                      .v = bench.Random(20, head_size),
                      .head_size = head_size,
                      .offsets = bench.Vector<int32_t>(DType::kI32, {0, 20}),
                      .max_length = 20,
                      .log_sums = bench.DenseOutput(20, 1)},
                     out);
  return bench.Fetch(out);
}

TEST_F(CudaDeviceTest, AlignedHeadsUseTheTensorCores) {
  std::vector<std::string> notes;
  const auto device = OpenGpu({.on_note = [&](const std::string& note) { notes.push_back(note); }});
  for (const int64_t size : {64, 128}) {
    EXPECT_NE(AttendOn(*device, size, Bench::Layout::kAligned).values,
              AttendOn(*device, size, Bench::Layout::kUnaligned).values);
  }
  EXPECT_THAT(notes, ::testing::IsEmpty());
}

TEST_F(EmulatorDeviceTest, TensorCoresThatFailTheirTrialAreLeftOut) {
  Emulator()->Set({.tensor_cores_are_wrong = true});
  std::vector<std::string> notes;
  const auto device = OpenGpu({.on_note = [&](const std::string& note) { notes.push_back(note); }});
  EXPECT_EQ(AttendOn(*device, 64, Bench::Layout::kAligned).values,
            AttendOn(*device, 64, Bench::Layout::kUnaligned).values);
  EXPECT_THAT(notes, ElementsAre(::testing::StartsWith(
                         "warning: on GPU 0, attention on tensor cores is wrong for heads of 64")));
}

TEST_F(CudaDeviceTest, HeadsTooWideForSharedMemoryAreRefused) {
  EXPECT_THAT(testing::ErrorOf([] { AttendOn(*OpenGpu(), 1024, Bench::Layout::kAligned); }),
              IsError(ErrorKind::kUnsupported, "heads of 1024 do not fit"));
}

TEST_F(EmulatorDeviceTest, AutoSaysWhatItTookAndCudaWhatIsMissing) {
  struct Host {
    emulator::Settings settings;
    const char* lack;
  };
  for (const Host& host : {Host{{.has_driver = false}, "no NVIDIA driver for CUDA"},
                           {{.gpus = 0}, "finds no GPU"},
                           {{.architecture = 7}, "compute capability 7.0"},
                           {{.gpus = 1}, "rank 1 has no GPU of its own"}}) {
    Emulator()->Set(host.settings);
    std::vector<std::string> notes;
    const Error error = testing::RanksError(
        2,
        [](const Context& context, int) {
          EXPECT_THAT(OpenDevice("auto", false, context)->description(), StartsWith("cpu"));
          OpenDevice("cuda", false, context);
        },
        {.on_note = [&](const std::string& note) { notes.push_back(note); }});
    EXPECT_THAT(error, IsError(ErrorKind::kUnsupported, host.lack));
    EXPECT_THAT(notes, ElementsAre(HasSubstr(host.lack)));
  }
  Emulator()->Set({});
  testing::RunRanks(3, [](const Context& context, int rank) {
    EXPECT_EQ(OpenDevice("auto", false, context)->description(),
              "cuda:" + std::to_string(rank) + ", emulated GPU");
  });
}

TEST(GpuAssignmentTest, EachRankTakesTheFirstFreeGpuThatItSees) {
  const auto gpus = [](const std::string& ids) {
    std::vector<GpuInfo> list;
    for (const char id : ids) list.push_back({.id = {id}, .problem = id == '!' ? "too old" : ""});
    return list;
  };
  EXPECT_THAT(AssignGpus({gpus("ab"), gpus("cd"), gpus("ab"), gpus("cd")}),
              ElementsAre(0, 0, 1, 1));
  EXPECT_THAT(AssignGpus({gpus("a"), gpus("b")}), ElementsAre(0, 0));
  EXPECT_THAT(AssignGpus({gpus("!ab"), gpus("!ab")}), ElementsAre(1, 2));
  EXPECT_THAT(testing::ErrorOf([&] { AssignGpus({gpus("a"), gpus("a")}); }),
              IsError(ErrorKind::kUnsupported, "rank 1 has no GPU of its own"));
}

TEST(GpuAssignmentTest, RanksWithDifferentHostIdsShareAGpuOnlyIfNoneIsFree) {
  const std::vector<GpuInfo> one = {{.id = "a"}};
  const std::vector<GpuInfo> two = {{.id = "a"}, {.id = "b"}};
  EXPECT_THAT(AssignGpus({one, one}, {"x", "y"}), ElementsAre(0, 0));
  EXPECT_THAT(AssignGpus({two, two}, {"x", "y"}), ElementsAre(0, 1));
  EXPECT_THAT(testing::ErrorOf([&] { AssignGpus({one, one, one}, {"x", "y", "x"}); }),
              IsError(ErrorKind::kUnsupported, "rank 2 has no GPU of its own"));
}

}  // namespace
}  // namespace shardkeep::train
