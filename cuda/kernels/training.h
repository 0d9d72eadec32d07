// The functions that launch a training step's kernels. Each queues what the method of train::Ops
// with the same name does, and returns.
#pragma once

#include <cstdint>

#include "cuda/runtime/queue.h"
#include "train/device/ops.h"

namespace shardkeep::cuda {

using train::Matrix;

// The following are defined in elementwise.cu.
void Convert(Queue& queue, const Matrix& from, const Matrix& to);  // Copies between F32 and BF16.
void Activate(Queue& queue, train::Activation activation, const Matrix& x, const Matrix& y);
void ActivateBackward(Queue& queue, train::Activation activation, const Matrix& x, const Matrix& dy,
                      const Matrix& dx);
void DropAndAdd(Queue& queue, const Matrix& x, const Matrix& bias, const train::Dropout& dropout,
                const Matrix& residual, const Matrix& y);
void Scale(Queue& queue, const Matrix& x, float factor, const Matrix& row_factors);
void Rotate(Queue& queue, const Matrix& x, const Matrix& positions, const Matrix& table, bool back);
// Computes a product with one thread for each output. That is slow, so it is only for the products
// that cuBLASLt does not take.
void PlainMatMul(Queue& queue, const train::Product& product, const Matrix& out);

// The following are defined in normalize.cu.
void BiasBackward(Queue& queue, const Matrix& dy, const Matrix& bias_grad);
void Normalize(Queue& queue, const train::Normalization& norm, const Matrix& y);
void NormalizeBackward(Queue& queue, const train::Normalization& norm, const Matrix& dy,
                       const Matrix& dx, const Matrix& weight_grad, const Matrix& bias_grad);

// The following are defined in attention.cu.
enum class AttentionMath : uint8_t { kFp32, kTensorCores };
inline constexpr int64_t kLargestTensorCoreHead = 128;
// Returns whether `heads` is BF16, `head_size` is at most kLargestTensorCoreHead, and every head
// starts at a multiple of 16 bytes.
bool SuitsTensorCores(const Matrix& heads, int64_t head_size);
// Both throw Error (kUnsupported) if the heads are so large that their tiles do not fit a block's
// shared memory.
void Attend(Queue& queue, AttentionMath math, const train::Attention& attention, const Matrix& out);
void AttendBackward(Queue& queue, AttentionMath math, const train::Attention& attention,
                    const Matrix& out, const Matrix& dout, const Matrix& dq, const Matrix& dk,
                    const Matrix& dv);

// The following are defined in embedding.cu.
void Embed(Queue& queue, const train::Lookup& lookup, bool accumulate, const Matrix& out);
void EmbedBackward(Queue& queue, const train::Lookup& lookup, const Matrix& dout);

// The following are defined in loss.cu.
void SummarizeLogits(Queue& queue, const train::LogitShard& shard, const Matrix& statistics);
void CrossEntropy(Queue& queue, const train::LogitShard& shard, const Matrix& statistics,
                  const Matrix& totals, bool gradient);

// The following are defined in adam.cu.
void AddSquares(Queue& queue, const Matrix& x, const train::Segments& weights, const Matrix& sum);
void PrepareAdam(Queue& queue, const train::AdamOptions& options, const Matrix& squares,
                 const Matrix& divisor, train::AdamScalars* scalars);
void Adam(Queue& queue, const train::AdamOptions& options, float lr,
          const train::AdamScalars* scalars, const train::AdamShard& shard);

}  // namespace shardkeep::cuda
