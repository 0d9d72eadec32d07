// The CPU's implementation of the operations in train/device/ops.h.
#pragma once

#include <cstdint>

#include "train/cpu/kernels.h"
#include "train/cpu/memory.h"
#include "train/cpu/rows.h"
#include "train/cpu/thread_pool.h"
#include "train/device/ops.h"

namespace shardkeep::train {

class OneDnn;

// Cuts each operation into tasks for a ThreadPool, and leaves the arithmetic to Kernels. Except in
// oneDNN's products, the order of every sum is independent of the number of threads.
class CpuOps final : public Ops {
 public:
  // If `onednn` is not null, it computes the matrix products that are large enough.
  CpuOps(int threads, const Kernels& kernels, const OneDnn* onednn)
      : kernels_(kernels), onednn_(onednn), pool_(threads) {}

  // These are defined in elementwise.cc.
  void Zero(const Matrix& x) override;
  void Copy(const Matrix& from, const Matrix& to) override;
  void Activate(Activation activation, const Matrix& x, const Matrix& y) override;
  void ActivateBackward(Activation activation, const Matrix& x, const Matrix& dy,
                        const Matrix& dx) override;
  void DropAndAdd(const Matrix& x, const Matrix& bias, const Dropout& dropout,
                  const Matrix& residual, const Matrix& y) override;
  void Scale(const Matrix& x, float factor, const Matrix& row_factors) override;
  void Rotate(const Matrix& x, const Matrix& positions, const Matrix& table, bool back) override;

  // This is defined in matmul.cc.
  void MatMul(const Product& product, const Matrix& out) override;

  // These are defined in normalize.cc.
  void BiasBackward(const Matrix& dy, const Matrix& bias_grad) override;
  void Normalize(const Normalization& norm, const Matrix& y) override;
  void NormalizeBackward(const Normalization& norm, const Matrix& dy, const Matrix& dx,
                         const Matrix& weight_grad, const Matrix& bias_grad) override;

  // These are defined in attention.cc.
  void Attend(const Attention& attention, const Matrix& out) override;
  void AttendBackward(const Attention& attention, const Matrix& out, const Matrix& dout,
                      const Matrix& dq, const Matrix& dk, const Matrix& dv) override;

  // These are defined in vocabulary.cc.
  void Embed(const Lookup& lookup, bool accumulate, const Matrix& out) override;
  void EmbedBackward(const Lookup& lookup, const Matrix& dout) override;
  void SummarizeLogits(const LogitShard& shard, const Matrix& statistics) override;
  void CrossEntropy(const LogitShard& shard, const Matrix& statistics, const Matrix& totals,
                    bool gradient) override;

  // These are defined in adam.cc.
  void AddSquares(const Matrix& x, const Segments& weights, const Matrix& sum) override;
  void PrepareAdam(const AdamOptions& options, const Matrix& squares, const Matrix& divisor,
                   AdamScalars* scalars) override;
  void Adam(const AdamOptions& options, float lr, const AdamScalars* scalars,
            const AdamShard& shard) override;

 private:
  // Returns scratch memory that all tasks of one operation share. Arrays that were taken from it
  // before are no longer valid.
  Scratch& Shared() {
    shared_.Reset();
    return shared_;
  }

  const Kernels& kernels_;
  const OneDnn* onednn_;
  ThreadPool pool_;
  Scratch shared_;
};

}  // namespace shardkeep::train
