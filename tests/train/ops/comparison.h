// Tests an operation through the Device interface alone, on every back end.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "train/device/device.h"
#include "train/device/philox.h"

namespace shardkeep::train {

// A matrix of doubles on the host, which holds inputs and expected results.
struct Table {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<double> values = std::vector<double>(rows * columns);

  double& operator()(int64_t row, int64_t column) { return values[row * columns + column]; }
  double operator()(int64_t row, int64_t column) const { return values[row * columns + column]; }
};

// A matrix on the device, and the values that it began with.
struct Operand : Matrix {
  Table host;

  double operator()(int64_t row, int64_t column) const { return host(row, column); }
};

// A dropout for the device, with what the host needs to compute the same mask from its definition.
struct DropoutCase {
  Dropout dropout;
  std::vector<int32_t> samples;
  std::vector<int32_t> positions;

  double Factor(int64_t row, int64_t column, int64_t head = 0) const;
};

// Makes operands on a device and checks results. It owns what it makes, and the same calls make the
// same values.
class Bench {
 public:
  // Whether rows start at any element, or at multiples of 16 bytes as a GPU's fast paths need.
  enum class Layout : uint8_t { kUnaligned, kAligned };

  Bench(Device& device, DType dtype, Layout layout = Layout::kUnaligned)
      : device_(device), dtype_(dtype), layout_(layout) {}
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;
  ~Bench();

  Ops& ops() { return device_.ops(); }
  DType dtype() const { return dtype_; }
  Layout layout() const { return layout_; }

  // Uploads `table`, rounded to F32 or BF16. Between its rows is a gap of NaN, which Fetch expects
  // to find again.
  Operand Place(Table table, DType dtype);
  Operand Place(Table table) { return Place(std::move(table), dtype_); }
  Table Draw(int64_t rows, int64_t columns, double bound = 1);
  Operand Random(int64_t rows, int64_t columns, double bound = 1) {
    return Place(Draw(rows, columns, bound));
  }
  // Returns a matrix that is all NaN, so that it shows if an operation reads its output or leaves
  // part of it unwritten.
  Operand Output(int64_t rows, int64_t columns);
  Matrix DenseOutput(int64_t rows, int64_t columns);  // Its dtype is F32.
  DropoutCase MakeDropout(int64_t rows, float rate);

  template <typename T>
  Matrix Vector(DType dtype, const std::vector<T>& values) {
    return Upload(values.data(), dtype, 1, static_cast<int64_t>(values.size()));
  }

  // Downloads and returns the elements of `x`, which must be dense.
  template <typename T>
  std::vector<T> Elements(const Matrix& x) {
    std::vector<T> values(x.size_bytes() / sizeof(T));
    Download(x, values.data());
    return values;
  }

  Table Fetch(const Matrix& x);

  // Expects `x` to equal `expected`. It allows one rounding to the dtype of `x`, and FP32's errors
  // in terms as large as `scale`. Each element of `slack` allows that much more.
  void Expect(const char* what, const Matrix& x, const Table& expected, double scale = 1,
              const Table& slack = {});

  // Returns all bytes that have been downloaded, so that two runs can be compared.
  const std::string& record() const { return record_; }

 private:
  Matrix Upload(const void* from, DType dtype, int64_t rows, int64_t columns);
  void Download(const Matrix& x, void* to);

  Device& device_;
  DType dtype_;
  Layout layout_;
  std::mt19937 random_{7};  // NOLINT(bugprone-random-generator-seed): runs are to repeat.
  std::vector<Matrix> owned_;
  std::string record_;
};

enum class Subject : uint8_t { kMatMul, kOther };

// Runs `test` in F32 and BF16 on each CPU back end, with 1 and with 3 threads, and expects the same
// bits from both where Ops promises them. When CUDA is tested (tests/cuda/gpus.h), it runs there
// instead, in both layouts and twice. Under the emulator, the two runs have the warps in opposite
// orders.
void OnEveryDevice(const std::function<void(Bench&)>& test, Subject subject = Subject::kOther);

}  // namespace shardkeep::train
