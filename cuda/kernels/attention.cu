// Tiled attention with an online softmax. The backward pass computes the scores twice, once by
// queries and once by keys, so that one thread writes each output and no atomics are needed.
#include <cfloat>
#include <string>

#include "ckpt/base/error.h"
#include "cuda/kernels/attention_scores.cuh"
#include "cuda/kernels/attention_tiles.cuh"
#include "cuda/kernels/training.h"

namespace shardkeep::cuda {
namespace {

// The number of blocks that must fit on a multiprocessor. Left to itself, the compiler spills
// registers to fit more.
constexpr int kLeastAttentionBlocks = 2;

template <typename Math>
__global__ void __launch_bounds__(kMostAttentionThreads, kLeastAttentionBlocks)
    AttendKernel(const __grid_constant__ AttentionJob job) {
  using Block = AttentionBlock<Math, Side::kQueries>;
  constexpr int kRows = Block::Sums::kLaneRows;
  const Block block(job);
  if (block.is_empty()) return;
  block.FillOwn(0, job.q);
  block.FillFirstTile();
  AwaitTiles();
  const auto queries = block.Own(0);
  typename Block::Sums out;
  // Each row's largest scaled score. It starts finite, so that a score of -inf less it is not NaN.
  float largest[kRows];
  float totals[kRows] = {};  // The softmax's denominators, summed over this lane's columns only.
#pragma unroll
  for (float& each : largest) each = -FLT_MAX;

  block.ForEachTile([&](const auto& tile) {
    auto p = ScoresOf(block, tile, queries);
    const float factor = PendingFactor<Math>(job);
    float rescales[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float most = p(row, 0);
#pragma unroll
      for (int i = 1; i < Block::Scores::kLaneColumns; ++i) most = fmaxf(most, p(row, i));
      most = fmaxf(largest[row], ReduceLanes<kQuad>(most, Larger()) * factor);
      rescales[row] = Exp2(largest[row] - most);
      largest[row] = most;
    }
    out.ForEach([&](int row, int i) { out(row, i) *= rescales[row]; });
    ForEachWithDropout(block, tile, [&](int row, int i, float kept) {
      const float power = Exp2(fmaf(p(row, i), factor, -largest[row]));
      totals[row] = i == 0 ? fmaf(totals[row], rescales[row], power) : totals[row] + power;
      p(row, i) = power * kept;
    });
    block.AddRows(p, tile.b, out);
  });

  float inverses[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const float total = ReduceLanes<kQuad>(totals[row], Plus());
    // If rounding has made the total 0 for a score beyond 2^30, the row becomes NaN and not zeros.
    const bool sees_no_key = total == 0 && largest[row] == -FLT_MAX;
    inverses[row] = sees_no_key ? 0 : 1 / total;
    if (block.TokenOf(row) < 0 || !block.is_first_slice() || Lane() % kQuad != 0) continue;
    job.log_sums[block.TokenOf(row) * job.heads + block.head()] =
        sees_no_key ? 0 : largest[row] + log2f(total);
  }
  block.Store(out, job.out, [&](int row) { return inverses[row]; });
}

// Computes the gradient of the queries, and writes `job.mean_grads` for KeyGradKernel.
template <typename Math>
__global__ void __launch_bounds__(kMostAttentionThreads, kLeastAttentionBlocks)
    QueryGradKernel(const __grid_constant__ AttentionJob job) {
  using Block = AttentionBlock<Math, Side::kQueries>;
  constexpr int kRows = Block::Sums::kLaneRows;
  const Block block(job);
  if (block.is_empty()) return;
  block.FillOwn(0, job.q);
  block.FillOwn(1, job.dout);
  block.FillFirstTile();
  float log_sums[kRows];
  float mean_grads[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int64_t token = block.NearestTokenOf(row);
    log_sums[row] = job.log_sums[token * job.heads + block.head()];
    mean_grads[row] = Math::PartOfDot(job.out, job.dout, token,
                                      int64_t{block.head()} * job.head_size, job.head_size);
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    mean_grads[row] = ReduceLanes<kQuad>(mean_grads[row], Plus());
    if (block.TokenOf(row) < 0 || !block.is_first_slice() || Lane() % kQuad != 0) continue;
    job.mean_grads[block.TokenOf(row) * job.heads + block.head()] = mean_grads[row];
  }
  AwaitTiles();
  const auto queries = block.Own(0);
  const auto out_grads = block.Own(1);
  typename Block::Sums dq;

  block.ForEachTile([&]<bool kIsPlain>(const Tile<Math, kIsPlain>& tile) {
    const auto scores = ScoresOf(block, tile, queries);
    auto grads = block.Dots(out_grads, tile.b);
    const float factor = PendingFactor<Math>(job);
    ForEachWithDropout(block, tile, [&](int row, int i, float kept) {
      grads(row, i) = Exp2(fmaf(scores(row, i), factor, -log_sums[row])) *
                      (grads(row, i) * kept - mean_grads[row]);
    });
    if constexpr (!kIsPlain) AddBiasTerms(block, tile, grads);
    block.AddRows(grads, tile.a, dq);
  });
  block.Store(dq, job.dq, [&](int) { return job.scale; });
}

// Computes the gradients of the keys and values. A block goes through the tiles of each query head
// that uses its keys.
template <typename Math>
__global__ void __launch_bounds__(kMostAttentionThreads, kLeastAttentionBlocks)
    KeyGradKernel(const __grid_constant__ AttentionJob job) {
  using Block = AttentionBlock<Math, Side::kKeys>;
  const Block block(job);
  if (block.is_empty()) return;
  block.FillOwn(0, job.k);
  block.FillOwn(1, job.v);
  block.FillFirstTile();
  AwaitTiles();
  const auto keys = block.Own(0);
  const auto values = block.Own(1);
  typename Block::Sums dk;
  typename Block::Sums dv;

  block.ForEachTile([&](const auto& tile) {
    auto p = ScoresOf(block, tile, keys);
    auto grads = block.Dots(values, tile.b);
    const float factor = PendingFactor<Math>(job);
    ForEachWithDropout(block, tile, [&](int row, int i, float kept) {
      const Softmax softmax = tile.softmaxes[p.ColumnOf(i)];
      const float probability = Exp2(fmaf(p(row, i), factor, -softmax.log_sum));
      grads(row, i) = probability * (grads(row, i) * kept - softmax.mean_grad);
      p(row, i) = probability * kept;
    });
    block.AddRows(p, tile.b, dv);
    block.AddRows(grads, tile.a, dk);
  });
  block.Store(dk, job.dk, [&](int) { return job.scale; });
  block.Store(dv, job.dv, [](int) { return 1.0F; });
}

AttentionJob JobOf(const train::Attention& attention, const Matrix& out) {
  AttentionJob job;
  job.q = attention.q;
  job.k = attention.k;
  job.v = attention.v;
  job.out = out;
  job.log_sums = DataOf<float>(attention.log_sums);
  job.offsets = DataOf<int32_t>(attention.offsets);
  job.key_offsets = DataOf<int32_t>(attention.offsets_of_keys());
  job.positions = DataOf<int32_t>(attention.positions);
  job.bias = DataOf<float>(attention.bias);
  job.reach = static_cast<int>(attention.bias.columns / 2);
  job.key_mask = DataOf<int32_t>(attention.key_mask);
  job.drop = DropMask(attention.dropout);
  job.first_head = static_cast<int>(attention.first_head);
  job.heads = static_cast<int>(attention.q.columns / attention.head_size);
  job.group = static_cast<int>(attention.q.columns / attention.k.columns);
  job.head_size = static_cast<int>(attention.head_size);
  job.scale = attention.scale;
  job.causal = attention.causal;
  job.folds_scale = !attention.bias && attention.scale > 0;
  job.has_plain_tiles = job.folds_scale && !attention.key_mask && attention.dropout.rate == 0;
  return job;
}

// Launches `kernel` over the tiles of `side`. A block gets up to kMostAttentionWarps warps, as its
// shared memory allows, given `own_tiles` tiles for each. Throws Error if too few fit.
template <typename Math>
void LaunchTiles(Queue& queue, void (*kernel)(AttentionJob), AttentionJob job,
                 const train::Attention& attention, Side side, int own_tiles) {
  const bool by_keys = side == Side::kKeys;
  const int heads = by_keys ? job.heads / job.group : job.heads;
  const auto bytes_for = [&](int warps) {
    return TileMemory<Math>::Bytes(job.head_size, own_tiles * warps * Math::kWarpRows);
  };
  int warps = kMostAttentionWarps;
  while (warps >= Math::kLeastWarps && bytes_for(warps) > queue.max_shared_bytes()) warps /= 2;
  if (warps < Math::kLeastWarps) {
    throw Error(ErrorKind::kUnsupported,
                "heads of " + std::to_string(job.head_size) +
                    " do not fit this GPU's shared memory. Use smaller heads, or the CPU.");
  }
  job.tiles = static_cast<int>(
      CeilDiv(by_keys ? attention.most_keys() : attention.max_length, warps * Math::kWarpRows));
  job.slices = static_cast<int>(CeilDiv(job.head_size, Math::kOutputs));
  const int64_t blocks = (attention.offsets.size() - 1) * heads * job.slices * job.tiles;
  Launch(queue, {blocks, bytes_for(warps), warps * kLanes}, "starting attention", kernel, job);
}

// The products that each of the three kernels uses.
template <typename ForOut, typename ForQueries = ForOut, typename ForKeys = ForOut>
struct KernelMaths {
  using Forward = ForOut;
  using QueryGrad = ForQueries;
  using KeyGrad = ForKeys;
};

// These shapes fill the registers. A warp owns 32 rows where they fit, since each matrix that it
// loads from shared memory then serves twice as many products.
using NarrowHeadMaths = KernelMaths<TensorCoreMath<64, 32, 64, OwnRowsIn::kRegisters>,
                                    TensorCoreMath<64, 32, 32, OwnRowsIn::kRegisters>,
                                    TensorCoreMath<64, 32, 32, OwnRowsIn::kSharedMemory>>;
using WideHeadMaths =
    KernelMaths<TensorCoreMath<kLargestTensorCoreHead, 32, 32, OwnRowsIn::kSharedMemory>,
                TensorCoreMath<kLargestTensorCoreHead, 16, 32, OwnRowsIn::kRegisters>,
                TensorCoreMath<kLargestTensorCoreHead, 16, 32, OwnRowsIn::kSharedMemory>>;

template <typename Body>
void WithMaths(AttentionMath math, int64_t head_size, const Body& body) {
  if (math == AttentionMath::kFp32) return body(KernelMaths<Fp32Math>());
  if (head_size <= 64) return body(NarrowHeadMaths());
  body(WideHeadMaths());
}

}  // namespace

bool SuitsTensorCores(const Matrix& heads, int64_t head_size) {
  return heads.dtype == DType::kBF16 && head_size <= kLargestTensorCoreHead &&
         head_size % kChunk == 0 && heads.stride % kChunk == 0 &&
         reinterpret_cast<uintptr_t>(heads.data) % 16 == 0;
}

void Attend(Queue& queue, AttentionMath math, const train::Attention& attention,
            const Matrix& out) {
  if (out.size() == 0) return;
  const AttentionJob job = JobOf(attention, out);
  WithMaths(math, attention.head_size, [&]<typename Maths>(Maths) {
    using Math = typename Maths::Forward;
    LaunchTiles<Math>(queue, AttendKernel<Math>, job, attention, Side::kQueries, 1);
  });
}

void AttendBackward(Queue& queue, AttentionMath math, const train::Attention& attention,
                    const Matrix& out, const Matrix& dout, const Matrix& dq, const Matrix& dk,
                    const Matrix& dv) {
  if (out.size() == 0 && dk.size() == 0) return;
  AttentionJob job = JobOf(attention, out);
  job.dout = dout;
  job.dq = dq;
  job.dk = dk;
  job.dv = dv;
  job.mean_grads = queue.Scratch<float>(out.rows * job.heads);
  const int64_t bias_size = attention.bias_grad.size();
  Matrix terms;
  if (out.rows * bias_size > 0) {
    job.bias_terms = queue.Scratch<float>(out.rows * bias_size, Queue::Area::kSecond);
    terms = Matrix::Dense(job.bias_terms, DType::kF32, out.rows, bias_size);
    Check(cudaMemsetAsync(terms.data, 0, terms.size_bytes(), queue.stream()), "queuing a fill");
  }
  WithMaths(math, attention.head_size, [&]<typename Maths>(Maths) {
    using ByQueries = typename Maths::QueryGrad;
    using ByKeys = typename Maths::KeyGrad;
    LaunchTiles<ByQueries>(queue, QueryGradKernel<ByQueries>, job, attention, Side::kQueries, 2);
    LaunchTiles<ByKeys>(queue, KeyGradKernel<ByKeys>, job, attention, Side::kKeys, 2);
  });
  if (terms)
    BiasBackward(queue, terms, Matrix::Dense(attention.bias_grad.data, DType::kF32, 1, bias_size));
}

}  // namespace shardkeep::cuda
