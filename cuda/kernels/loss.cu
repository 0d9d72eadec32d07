// Cross-entropy over logits whose columns may be split over ranks. The kernels read the logits
// twice and write them once, and keep no probabilities.
#include <cmath>

#include "cuda/kernels/rows.cuh"
#include "cuda/kernels/training.h"

namespace shardkeep::cuda {
namespace {

using train::kNoLabel;
using train::kSoftmaxStatistics;

struct Logits {
  explicit Logits(const train::LogitShard& shard)
      : values(shard.logits),
        labels(DataOf<int32_t>(shard.labels)),
        first_id(shard.first_id),
        rows(shard.logits.rows),
        columns(shard.logits.columns),
        real_columns(shard.real_columns) {}

  Rows values;
  const int32_t* labels;
  int64_t first_id;
  int64_t rows;
  int64_t columns;
  int64_t real_columns;
};

// Returns what to subtract from the logits before exp. That is `largest`, or 0 if there has been no
// logit so far, since subtracting -inf would give NaN.
__device__ __forceinline__ float ShiftFor(float largest) {
  return largest == -INFINITY ? 0 : largest;
}

__global__ void SummarizeKernel(Logits logits, float* statistics) {
  for (int64_t row = blockIdx.x; row < logits.rows; row += gridDim.x) {
    float largest = -INFINITY;
    float sum = 0;
    ForChunksOfRow<kThreads>(row, logits.real_columns, [&](ChunkPlace at) {
      Chunk x = logits.values.Load(at);
      const float before = largest;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i >= at.count) x[i] = -INFINITY;
        largest = fmaxf(largest, x[i]);
      }
      const float shift = ShiftFor(largest);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = expf(x[i] - shift);
      sum = sum * expf(before - shift) + SumOf(x);
    });
    const float overall = ReduceBlock(largest, Larger());
    sum = ReduceBlock(sum * expf(largest - ShiftFor(overall)), Plus());
    if (threadIdx.x > 0) continue;
    const int64_t label = logits.labels[row] - logits.first_id;
    float* const out = statistics + row * kSoftmaxStatistics;
    out[0] = overall;
    out[1] = sum;
    out[2] = label >= 0 && label < logits.real_columns ? logits.values.Get(row, label) : 0;
  }
}

struct Softmax {
  float largest = -INFINITY;
  double sum = 0;
  double label_logit = 0;
};

struct AllShards {
  const float* statistics;
  int64_t size;

  __device__ Softmax Merge(int64_t row, int64_t rows) const {
    const int64_t step = rows * kSoftmaxStatistics;
    Softmax merged;
    for (int64_t at = row * kSoftmaxStatistics; at < size; at += step) {
      merged.largest = fmaxf(merged.largest, statistics[at]);
    }
    for (int64_t at = row * kSoftmaxStatistics; at < size; at += step) {
      merged.sum += double{statistics[at + 1]} * expf(statistics[at] - merged.largest);
      merged.label_logit += statistics[at + 2];
    }
    return merged;
  }
};

// Adds the loss and the count of labels to `totals`. It runs as one block, so that the sum has a
// fixed order.
__global__ void AddLossKernel(Logits logits, AllShards shards, double* totals) {
  double loss = 0;
  double count = 0;
  for (int64_t row = threadIdx.x; row < logits.rows; row += kThreads) {
    if (logits.labels[row] == kNoLabel) continue;
    const Softmax softmax = shards.Merge(row, logits.rows);
    loss += log(softmax.sum) + (softmax.largest - softmax.label_logit);
    count += 1;
  }
  loss = ReduceBlock(loss, Plus());
  count = ReduceBlock(count, Plus());
  if (threadIdx.x > 0) return;
  totals[0] += loss;
  totals[1] += count;
}

__global__ void LossGradientKernel(Logits logits, AllShards shards) {
  for (int64_t row = blockIdx.x; row < logits.rows; row += gridDim.x) {
    const int64_t label = logits.labels[row] - logits.first_id;
    const int64_t end = logits.labels[row] == kNoLabel ? 0 : logits.real_columns;
    const Softmax softmax = shards.Merge(row, logits.rows);
    const float inverse = 1 / static_cast<float>(softmax.sum);
    ForChunksOfRow<kThreads>(row, logits.columns, [&](ChunkPlace at) {
      Chunk x = logits.values.Load(at);
      const int real = ChunkAt(row, Least(at.column, end), end).count;
      const int hit = label >= at.column && label < at.column + kChunk
                          ? static_cast<int>(label - at.column)
                          : -1;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        x[i] = i < real ? expf(x[i] - softmax.largest) * inverse - (i == hit ? 1.0F : 0.0F) : 0;
      }
      logits.values.Store(at, x);
    });
  }
}

}  // namespace

void SummarizeLogits(Queue& queue, const train::LogitShard& shard, const Matrix& statistics) {
  Launch(queue, GridFor(queue, shard.logits.rows, 1, kReductionBytes), "starting a softmax",
         SummarizeKernel, Logits(shard), DataOf<float>(statistics));
}

void CrossEntropy(Queue& queue, const train::LogitShard& shard, const Matrix& statistics,
                  const Matrix& totals, bool gradient) {
  const AllShards shards = {DataOf<float>(statistics), statistics.size()};
  if (totals) {
    Launch(queue, {1, kReductionBytes}, "starting the loss", AddLossKernel, Logits(shard), shards,
           DataOf<double>(totals));
  }
  if (!gradient) return;
  Launch(queue, GridFor(queue, shard.logits.rows, 1), "starting the loss's gradient",
         LossGradientKernel, Logits(shard), shards);
}

}  // namespace shardkeep::cuda
