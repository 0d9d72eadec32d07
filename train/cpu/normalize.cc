#include "train/cpu/cpu_ops.h"

namespace shardkeep::train {
namespace {

// Rows are summed in groups of this many, and then the groups are summed in order. So the result
// does not depend on the number of threads.
constexpr int64_t kGroupRows = 32;

// Adds the rows of the F32 `sums` to the vector `grad`.
void AddGroups(const Kernels& kernels, ThreadPool& pool, const Matrix& sums, const Matrix& grad) {
  constexpr int64_t kColumns = 1024;
  if (!grad || sums.rows == 0) return;
  pool.ForEach(CeilDiv(sums.columns, kColumns), sums.rows * kColumns,
               [&](int64_t i, Scratch& scratch) {
                 const Range columns = NthRun(i, kColumns, sums.columns);
                 float* total = RowOf<float>(sums) + columns.begin;
                 for (int64_t row = 1; row < sums.rows; ++row) {
                   kernels.add(total, total + row * sums.stride, columns.size(), total);
                 }
                 const RowPiece piece = {0, columns};
                 kernels.add(Read(kernels, grad, piece, scratch), total, columns.size(), total);
                 WriteBack(kernels, total, grad, piece);
               });
}

Matrix TakeGroups(Scratch& scratch, const Matrix& x) {
  const int64_t groups = CeilDiv(x.rows, kGroupRows);
  return Matrix::Dense(scratch.TakeZeros(groups * x.columns), DType::kF32, groups, x.columns);
}

}  // namespace

void CpuOps::BiasBackward(const Matrix& dy, const Matrix& bias_grad) {
  if (dy.size() == 0) return;
  const Matrix sums = TakeGroups(Shared(), dy);
  pool_.ForEach(sums.rows, kGroupRows * dy.columns, [&](int64_t group, Scratch& scratch) {
    const Range rows = NthRun(group, kGroupRows, dy.rows);
    float* sum = RowOf<float>(sums, group);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      scratch.Reset();
      kernels_.add(sum, Read(kernels_, dy, {row, {0, dy.columns}}, scratch), dy.columns, sum);
    }
  });
  AddGroups(kernels_, pool_, sums, bias_grad);
}

void CpuOps::Normalize(const Normalization& norm, const Matrix& y) {
  if (y.size() == 0) return;
  Scratch& shared = Shared();
  const float* weight = Read(kernels_, norm.weight, shared);
  const float* bias = Read(kernels_, norm.bias, shared);
  pool_.ForEach(y.rows, y.columns, [&](int64_t row, Scratch& scratch) {
    const RowPiece piece = {row, {0, y.columns}};
    float* out = Overwrite(y, piece, scratch);
    kernels_.normalize(
        {y.columns, norm.kind == NormKind::kLayer, Read(kernels_, norm.x, piece, scratch), weight,
         RowOf<float>(norm.statistics) + 2 * row},
        norm.epsilon, bias, out);
    WriteBack(kernels_, out, y, piece);
  });
}

void CpuOps::NormalizeBackward(const Normalization& norm, const Matrix& dy, const Matrix& dx,
                               const Matrix& weight_grad, const Matrix& bias_grad) {
  if (dy.size() == 0) return;
  Scratch& shared = Shared();
  const Matrix weight_sums = TakeGroups(shared, dy);
  const Matrix bias_sums = TakeGroups(shared, dy);
  const float* weight = Read(kernels_, norm.weight, shared);
  pool_.ForEach(weight_sums.rows, kGroupRows * dy.columns, [&](int64_t group, Scratch& scratch) {
    const Range rows = NthRun(group, kGroupRows, dy.rows);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      scratch.Reset();
      const RowPiece piece = {row, {0, dy.columns}};
      const float* out_grad = Read(kernels_, dy, piece, scratch);
      float* in_grad = Read(kernels_, dx, piece, scratch);
      kernels_.normalize_backward(
          {dy.columns, norm.kind == NormKind::kLayer, Read(kernels_, norm.x, piece, scratch),
           weight, RowOf<float>(norm.statistics) + 2 * row},
          out_grad, in_grad, RowOf<float>(weight_sums, group), RowOf<float>(bias_sums, group));
      WriteBack(kernels_, in_grad, dx, piece);
    }
  });
  AddGroups(kernels_, pool_, weight_sums, weight_grad);
  AddGroups(kernels_, pool_, bias_sums, bias_grad);
}

}  // namespace shardkeep::train
