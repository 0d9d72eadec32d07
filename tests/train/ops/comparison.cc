#include "tests/train/ops/comparison.h"

#include <cmath>
#include <limits>

#include <gtest/gtest.h>

#include "ckpt/base/bytes.h"
#include "tests/cuda/gpus.h"
#include "train/cpu/cpu_device.h"
#include "train/device/bf16.h"

namespace shardkeep::train {
namespace {

constexpr int64_t kGap = 3;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

void OnCuda(const std::function<void(Bench&)>& test) {
  SHARDKEEP_NEEDS_GPUS(1);
  emulator::Control* const emulator = testing::Emulator();
  for (const Bench::Layout layout : {Bench::Layout::kUnaligned, Bench::Layout::kAligned}) {
    // A note fails the test, or a back end that leaves its fast path would pass unnoticed.
    const auto device =
        testing::OpenGpu({.small_grids = layout == Bench::Layout::kUnaligned,
                          .on_note = [](const std::string& note) { ADD_FAILURE() << note; }});
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      SCOPED_TRACE(std::string(DTypeName(dtype)) +
                   (layout == Bench::Layout::kUnaligned ? ", askew" : ", aligned"));
      std::vector<std::string> records;
      for (const bool is_reversed : {false, true}) {
        if (emulator != nullptr) emulator->Set({.is_reversed = is_reversed});
        Bench bench(*device, dtype, layout);
        test(bench);
        records.push_back(bench.record());
        if (::testing::Test::HasFailure()) return;
      }
      EXPECT_TRUE(records[0] == records[1]) << "the bits depend on the order of the warps";
    }
  }
  if (emulator == nullptr) return;
  emulator->Set({});
  EXPECT_EQ(emulator->TakeViolations(), std::vector<std::string>());
}

}  // namespace

double DropoutCase::Factor(int64_t row, int64_t column, int64_t head) const {
  if (dropout.rate == 0) return 1;
  const MaskRow mask = {dropout.key, dropout.site, static_cast<uint16_t>(head),
                        static_cast<uint32_t>(samples[row]), static_cast<uint32_t>(positions[row])};
  return IsKept(mask, column, dropout.rate) ? 1 / (1 - double{dropout.rate}) : 0;
}

Bench::~Bench() {
  for (const Matrix& x : owned_) device_.Free(x.data, x.size_bytes());
}

Matrix Bench::Upload(const void* from, DType dtype, int64_t rows, int64_t columns) {
  const Matrix x =
      Matrix::Dense(device_.Allocate(ByteCount(dtype, rows * columns)), dtype, rows, columns);
  owned_.push_back(x);
  device_.Upload(from, x);
  return x;
}

void Bench::Download(const Matrix& x, void* to) {
  device_.WaitFor(device_.Download(x, to));
  if (x.size() > 0) record_.append(static_cast<const char*>(to), x.size_bytes());
}

Operand Bench::Place(Table table, DType dtype) {
  const int64_t stride =
      layout_ == Layout::kUnaligned ? table.columns + kGap : RoundUp(table.columns + 1, 8);
  std::vector<float> wide(table.rows * stride, kNan);
  std::vector<uint16_t> narrow(wide.size(), RoundToBf16(kNan));
  for (int64_t row = 0; row < table.rows; ++row) {
    for (int64_t column = 0; column < table.columns; ++column) {
      const int64_t at = row * stride + column;
      wide[at] = static_cast<float>(table(row, column));
      narrow[at] = RoundToBf16(wide[at]);
      table(row, column) = dtype == DType::kF32 ? wide[at] : WidenBf16(narrow[at]);
    }
  }
  const void* from = dtype == DType::kF32 ? static_cast<void*>(wide.data()) : narrow.data();
  return {Upload(from, dtype, table.rows, stride).Columns(0, table.columns), std::move(table)};
}

Table Bench::Draw(int64_t rows, int64_t columns, double bound) {
  Table table{rows, columns};
  for (double& value : table.values) value = (static_cast<double>(random_()) * 0x1p-31 - 1) * bound;
  return table;
}

Operand Bench::Output(int64_t rows, int64_t columns) {
  return Place({rows, columns, std::vector<double>(rows * columns, kNan)});
}

Matrix Bench::DenseOutput(int64_t rows, int64_t columns) {
  return Upload(std::vector<float>(rows * columns, kNan).data(), DType::kF32, rows, columns);
}

DropoutCase Bench::MakeDropout(int64_t rows, float rate) {
  DropoutCase made;
  if (rate == 0) return made;
  for (int64_t row = 0; row < rows; ++row) {
    made.samples.push_back(static_cast<int32_t>(random_()));
    made.positions.push_back(static_cast<int32_t>(random_() % 5000));
  }
  made.dropout = {rate, 0xfedcba9876543210, 0x9005, Vector(DType::kI32, made.samples),
                  Vector(DType::kI32, made.positions)};
  return made;
}

Table Bench::Fetch(const Matrix& x) {
  const Matrix whole = Matrix::Dense(x.data, x.dtype, x.rows, x.stride);
  std::vector<float> wide;
  if (x.dtype == DType::kF32) {
    wide = Elements<float>(whole);
  } else {
    for (const uint16_t bits : Elements<uint16_t>(whole)) wide.push_back(WidenBf16(bits));
  }
  Table table{x.rows, x.columns};
  int64_t overwritten = 0;
  for (int64_t row = 0; row < x.rows; ++row) {
    const float* values = wide.data() + row * x.stride;
    for (int64_t column = 0; column < x.columns; ++column) table(row, column) = values[column];
    for (int64_t gap = x.columns; gap < x.stride; ++gap) overwritten += !std::isnan(values[gap]);
  }
  EXPECT_EQ(overwritten, 0) << "elements between the rows";
  return table;
}

void Bench::Expect(const char* what, const Matrix& x, const Table& expected, double scale,
                   const Table& slack) {
  const Table actual = Fetch(x);
  ASSERT_EQ(actual.values.size(), expected.values.size()) << what;
  const double rounding = x.dtype == DType::kF32 ? 0x1p-24 : 0x1p-8;
  for (size_t i = 0; i < actual.values.size(); ++i) {
    const double got = actual.values[i];
    const double want = expected.values[i];
    if (got == want || (std::isnan(got) && std::isnan(want))) continue;
    const double allowed =
        rounding * std::abs(want) + 1e-6 * scale + (slack.values.empty() ? 0 : slack.values[i]);
    if (std::isfinite(want) && std::abs(got - want) <= allowed) continue;
    FAIL() << what << " [" << i / x.columns << ", " << i % x.columns << "] of " << x.rows << " x "
           << x.columns << " is " << got << ", not " << want << ": off by " << got - want;
  }
}

void OnEveryDevice(const std::function<void(Bench&)>& test, Subject subject) {
  if (testing::TestsCuda()) return OnCuda(test);
  const bool avx2 = CpuPaths::Fastest().avx2;
  std::vector<CpuPaths> all = {{}};
  if (avx2) all.push_back({.avx2 = true});
  if (subject == Subject::kMatMul) all.push_back({.avx2 = avx2, .onednn = true});
  for (const CpuPaths paths : all) {
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      std::vector<std::string> records;
      for (const int threads : {1, 3}) {
        const std::unique_ptr<Device> device = OpenCpuDevice(threads, paths);
        SCOPED_TRACE(device->description() + ", " + std::string(DTypeName(dtype)));
        Bench bench(*device, dtype);
        test(bench);
        records.push_back(bench.record());
        if (::testing::Test::HasFailure()) return;
      }
      EXPECT_TRUE(paths.onednn || records[0] == records[1]) << "the bits depend on the threads";
    }
  }
}

}  // namespace shardkeep::train
