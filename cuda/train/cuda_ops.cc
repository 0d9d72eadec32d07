#include "cuda/train/cuda_ops.h"

#include <algorithm>
#include <initializer_list>
#include <map>

#include <fmt/core.h>

#include "cuda/kernels/training.h"
#include "cuda/runtime/check.h"
#include "cuda/train/attention_trial.h"
#include "cuda/train/blas.h"

namespace shardkeep::cuda {
namespace {

class CudaOps final : public train::Ops {
 public:
  CudaOps(Queue& queue, HostRing& ring, const CudaSettings& settings)
      : queue_(queue), ring_(ring), on_note_(settings.on_note), blas_(queue, settings) {}

  void Zero(const Matrix& x) override {
    if (x.size() == 0) return;
    Check(x.is_dense() ? cudaMemsetAsync(x.data, 0, x.size_bytes(), queue_.stream())
                       : cudaMemset2DAsync(x.data, ByteCount(x.dtype, x.stride), 0,
                                           ByteCount(x.dtype, x.columns), x.rows, queue_.stream()),
          "queuing a fill");
  }

  void Copy(const Matrix& from, const Matrix& to) override {
    if (to.size() == 0) return;
    if (from.dtype != to.dtype) {
      Convert(queue_, from, to);
      return;
    }
    Check(from.is_dense() && to.is_dense()
              ? cudaMemcpyAsync(to.data, from.data, to.size_bytes(), cudaMemcpyDeviceToDevice,
                                queue_.stream())
              : cudaMemcpy2DAsync(to.data, ByteCount(to.dtype, to.stride), from.data,
                                  ByteCount(to.dtype, from.stride), ByteCount(to.dtype, to.columns),
                                  to.rows, cudaMemcpyDeviceToDevice, queue_.stream()),
          "queuing a copy");
  }

  void MatMul(const train::Product& product, const Matrix& out) override {
    blas_.MatMul(product, out);
  }

  void BiasBackward(const Matrix& dy, const Matrix& bias_grad) override {
    cuda::BiasBackward(queue_, dy, bias_grad);
  }

  void Normalize(const train::Normalization& norm, const Matrix& y) override {
    cuda::Normalize(queue_, norm, y);
  }

  void NormalizeBackward(const train::Normalization& norm, const Matrix& dy, const Matrix& dx,
                         const Matrix& weight_grad, const Matrix& bias_grad) override {
    cuda::NormalizeBackward(queue_, norm, dy, dx, weight_grad, bias_grad);
  }

  void Activate(train::Activation activation, const Matrix& x, const Matrix& y) override {
    cuda::Activate(queue_, activation, x, y);
  }

  void ActivateBackward(train::Activation activation, const Matrix& x, const Matrix& dy,
                        const Matrix& dx) override {
    cuda::ActivateBackward(queue_, activation, x, dy, dx);
  }

  void DropAndAdd(const Matrix& x, const Matrix& bias, const train::Dropout& dropout,
                  const Matrix& residual, const Matrix& y) override {
    cuda::DropAndAdd(queue_, x, bias, dropout, residual, y);
  }

  void Scale(const Matrix& x, float factor, const Matrix& row_factors) override {
    cuda::Scale(queue_, x, factor, row_factors);
  }

  void Rotate(const Matrix& x, const Matrix& positions, const Matrix& table, bool back) override {
    cuda::Rotate(queue_, x, positions, table, back);
  }

  void Attend(const train::Attention& attention, const Matrix& out) override {
    cuda::Attend(queue_, MathFor(attention.head_size, {attention.q, attention.k, attention.v, out}),
                 attention, out);
  }

  void AttendBackward(const train::Attention& attention, const Matrix& out, const Matrix& dout,
                      const Matrix& dq, const Matrix& dk, const Matrix& dv) override {
    const AttentionMath math = MathFor(
        attention.head_size, {attention.q, attention.k, attention.v, out, dout, dq, dk, dv});
    cuda::AttendBackward(queue_, math, attention, out, dout, dq, dk, dv);
  }

  void Embed(const train::Lookup& lookup, bool accumulate, const Matrix& out) override {
    cuda::Embed(queue_, lookup, accumulate, out);
  }

  void EmbedBackward(const train::Lookup& lookup, const Matrix& dout) override {
    cuda::EmbedBackward(queue_, lookup, dout);
  }

  void SummarizeLogits(const train::LogitShard& shard, const Matrix& statistics) override {
    cuda::SummarizeLogits(queue_, shard, statistics);
  }

  void CrossEntropy(const train::LogitShard& shard, const Matrix& statistics, const Matrix& totals,
                    bool gradient) override {
    cuda::CrossEntropy(queue_, shard, statistics, totals, gradient);
  }

  void AddSquares(const Matrix& x, const train::Segments& weights, const Matrix& sum) override {
    cuda::AddSquares(queue_, x, weights, sum);
  }

  void PrepareAdam(const train::AdamOptions& options, const Matrix& squares, const Matrix& divisor,
                   train::AdamScalars* scalars) override {
    cuda::PrepareAdam(queue_, options, squares, divisor, scalars);
  }

  void Adam(const train::AdamOptions& options, float lr, const train::AdamScalars* scalars,
            const train::AdamShard& shard) override {
    cuda::Adam(queue_, options, lr, scalars, shard);
  }

 private:
  AttentionMath MathFor(int64_t head_size, std::initializer_list<Matrix> operands) {
    const auto suits = [&](const Matrix& x) { return SuitsTensorCores(x, head_size); };
    if (!std::ranges::all_of(operands, suits)) return AttentionMath::kFp32;
    if (!trusts_tensor_cores_.contains(head_size)) {
      const bool agree = TensorCoresAgree(queue_, ring_, head_size);
      trusts_tensor_cores_[head_size] = agree;
      if (!agree && on_note_) {
        on_note_({NoteLevel::kWarning,
                  fmt::format("on GPU {}, attention on tensor cores is wrong for heads of "
                              "{}, so it runs in FP32, which is slower. Test the GPU.",
                              queue_.ordinal(), head_size)});
      }
    }
    return trusts_tensor_cores_[head_size] ? AttentionMath::kTensorCores : AttentionMath::kFp32;
  }

  Queue& queue_;
  HostRing& ring_;
  std::function<void(const Note&)> on_note_;
  Blas blas_;
  // The result of TensorCoresAgree for each head size so far.
  std::map<int64_t, bool> trusts_tensor_cores_;
};

}  // namespace

std::unique_ptr<train::Ops> MakeCudaOps(Queue& queue, HostRing& ring,
                                        const CudaSettings& settings) {
  return std::make_unique<CudaOps>(queue, ring, settings);
}

}  // namespace shardkeep::cuda
