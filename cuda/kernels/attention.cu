// Tiled attention with an online softmax. The backward pass computes the scores twice, once by
// queries and once by keys, so that one thread writes each output and no atomics are needed.
#include <string>

#include "ckpt/base/error.h"
#include "cuda/kernels/attention_tiles.cuh"
#include "cuda/kernels/training.h"

namespace shardkeep::cuda {
namespace {

constexpr int kMostAttentionThreads = kMostAttentionWarps * kLanes;
// The number of blocks that must fit on a multiprocessor. Left to itself, the compiler spills
// registers to fit more.
constexpr int kLeastAttentionBlocks = 2;

template <typename Math>
__global__ void __launch_bounds__(kMostAttentionThreads, kLeastAttentionBlocks)
    AttendKernel(const __grid_constant__ AttentionJob job) {
  using Block = AttentionBlock<Math, Side::kQueries>;
  const Block block(job);
  if (block.is_empty()) return;
  const auto* const queries = block.FillOwn(0, job.q);
  const auto buffer_of = [&](int turn) { return block.BufferOf(turn, turn * Block::kOthers); };
  typename Block::Sums out;
  float largest[2] = {-INFINITY, -INFINITY};
  float totals[2] = {};  // The softmax's denominators, summed over this lane's columns only.
  Overlapped(
      block.other_tiles(),
      [&](int turn) { block.Fill(buffer_of(turn), job.k, job.v, block.head()); },
      [&](int turn) {
        const auto buffer = buffer_of(turn);
        auto p = block.ScoresOf(queries, buffer, block.head());
        float shifts[2] = {largest[0], largest[1]};
        p.ForEach([&](int b, int i, int half, int) {
          shifts[half] = fmaxf(shifts[half], p.values[b][i]);
        });
        float rescales[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float before = largest[half];
          largest[half] = ReduceLanes<kQuad>(shifts[half], Larger());
          shifts[half] = largest[half] == -INFINITY ? 0 : largest[half];
          rescales[half] = exp2f(before - shifts[half]);
          totals[half] *= rescales[half];
        }
        p.ForEach([&](int b, int i, int half, int) {
          p.values[b][i] = exp2f(p.values[b][i] - shifts[half]);
          totals[half] += p.values[b][i];
        });
        out.ForEach([&](int b, int i, int half, int) { out.values[b][i] *= rescales[half]; });
        block.Drop(buffer, p);
        block.AddRows(p, buffer.b, out);
      });

  float inverses[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = ReduceLanes<kQuad>(totals[half], Plus());
    inverses[half] = total == 0 ? 0 : 1 / total;
    if (block.TokenOf(half) < 0 || !block.is_first_slice() || Lane() % kQuad != 0) continue;
    job.log_sums[block.TokenOf(half) * job.heads + block.head()] =
        total == 0 ? 0 : largest[half] + log2f(total);
  }
  block.Store(out, inverses, job.out);
}

// Returns out · dout for one head of `token`, or 0 if `token` is negative. The lanes of a quad
// compute it together.
__device__ __forceinline__ float MeanGradOf(const AttentionJob& job, int64_t token, int head) {
  float sum = 0;
  if (token >= 0) {
    ForChunksOfRow<kQuad>(token, job.head_size, [&](ChunkPlace in_head) {
      const ChunkPlace at = in_head.Shifted(int64_t{head} * job.head_size);
      sum += SumOf(job.out.Load(at) * job.dout.Load(at));
    });
  }
  return ReduceLanes<kQuad>(sum, Plus());
}

// Computes the gradient of the queries, and writes `job.mean_grads` for KeyGradKernel.
template <typename Math>
__global__ void __launch_bounds__(kMostAttentionThreads, kLeastAttentionBlocks)
    QueryGradKernel(const __grid_constant__ AttentionJob job) {
  using Block = AttentionBlock<Math, Side::kQueries>;
  const Block block(job);
  if (block.is_empty()) return;
  const auto* const queries = block.FillOwn(0, job.q);
  const auto* const out_grads = block.FillOwn(1, job.dout);
  float log_sums[2] = {};
  float mean_grads[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t token = block.TokenOf(half);
    mean_grads[half] = MeanGradOf(job, token, block.head());
    if (token < 0) continue;
    const int64_t at = token * job.heads + block.head();
    log_sums[half] = job.log_sums[at];
    if (block.is_first_slice() && Lane() % kQuad == 0) job.mean_grads[at] = mean_grads[half];
  }

  const auto buffer_of = [&](int turn) { return block.BufferOf(turn, turn * Block::kOthers); };
  typename Block::Sums dq;
  Overlapped(
      block.other_tiles(),
      [&](int turn) { block.Fill(buffer_of(turn), job.k, job.v, block.head()); },
      [&](int turn) {
        const auto buffer = buffer_of(turn);
        const auto scores = block.ScoresOf(queries, buffer, block.head());
        auto grads = block.Dots(out_grads, buffer.b);
        block.Drop(buffer, grads);
        grads.ForEach([&](int b, int i, int half, int) {
          grads.values[b][i] =
              exp2f(scores.values[b][i] - log_sums[half]) * (grads.values[b][i] - mean_grads[half]);
        });
        block.AddBiasTerms(buffer, grads);
        block.AddRows(grads, buffer.a, dq);
      });
  block.Store(dq, {job.scale, job.scale}, job.dq);
}

// Computes the gradients of the keys and values. A block goes through the tiles of each query head
// that uses its keys.
template <typename Math>
__global__ void __launch_bounds__(kMostAttentionThreads, kLeastAttentionBlocks)
    KeyGradKernel(const __grid_constant__ AttentionJob job) {
  using Block = AttentionBlock<Math, Side::kKeys>;
  const Block block(job);
  if (block.is_empty()) return;
  const auto* const keys = block.FillOwn(0, job.k);
  const auto* const values = block.FillOwn(1, job.v);
  const int tiles = block.other_tiles();
  const auto buffer_of = [&](int turn) {
    return block.BufferOf(turn, block.others_begin() + turn % tiles * Block::kOthers);
  };
  const auto head_of = [&](int turn) { return block.head() * job.group + turn / tiles; };
  typename Block::Sums dk;
  typename Block::Sums dv;
  Overlapped(
      tiles * job.group,
      [&](int turn) {
        const auto buffer = buffer_of(turn);
        const int head = head_of(turn);
        block.Fill(buffer, job.q, job.dout, head);
        for (int i = threadIdx.x; i < Block::kOthers; i += blockDim.x) {
          const int64_t token = block.TokenAt(Side::kQueries, buffer.first + i);
          buffer.log_sums[i] = token < 0 ? 0 : job.log_sums[token * job.heads + head];
          buffer.mean_grads[i] = token < 0 ? 0 : job.mean_grads[token * job.heads + head];
        }
      },
      [&](int turn) {
        const auto buffer = buffer_of(turn);
        auto p = block.ScoresOf(keys, buffer, head_of(turn));
        auto grads = block.Dots(values, buffer.b);
        block.Drop(buffer, grads);
        p.ForEach([&](int b, int i, int, int query) {
          p.values[b][i] = exp2f(p.values[b][i] - buffer.log_sums[query]);
          grads.values[b][i] = p.values[b][i] * (grads.values[b][i] - buffer.mean_grads[query]);
        });
        block.AddRows(grads, buffer.a, dk);
        block.Drop(buffer, p);
        block.AddRows(p, buffer.b, dv);
      });
  block.Store(dk, {job.scale, job.scale}, job.dk);
  block.Store(dv, {1, 1}, job.dv);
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
  return job;
}

// Launches `kernel` over the tiles of `side`. A block gets up to kMostAttentionWarps warps, as its
// shared memory allows, given `own_tiles` tiles for each. Throws Error if not even one fits.
template <typename Math>
void LaunchTiles(Queue& queue, void (*kernel)(AttentionJob), AttentionJob job,
                 const train::Attention& attention, Side side, int own_tiles) {
  const bool by_keys = side == Side::kKeys;
  const int heads = by_keys ? job.heads / job.group : job.heads;
  const auto bytes_for = [&](int warps) {
    return TileMemory<Math>::Bytes(job.head_size, own_tiles * warps * kWarpRows);
  };
  int warps = kMostAttentionWarps;
  while (warps > 0 && bytes_for(warps) > queue.max_shared_bytes()) warps /= 2;
  if (warps == 0) {
    throw Error(ErrorKind::kUnsupported,
                "heads of " + std::to_string(job.head_size) +
                    " do not fit this GPU's shared memory. Use smaller heads, or the CPU.");
  }
  job.tiles = static_cast<int>(
      CeilDiv(by_keys ? attention.most_keys() : attention.max_length, warps * kWarpRows));
  job.slices = static_cast<int>(CeilDiv(job.head_size, Math::kOutputs));
  const int64_t blocks = (attention.offsets.size() - 1) * heads * job.slices * job.tiles;
  Launch(queue, {blocks, bytes_for(warps), warps * kLanes}, "starting attention", kernel, job);
}

template <typename Body>
void WithMath(AttentionMath math, int64_t head_size, const Body& body) {
  if (math == AttentionMath::kFp32) return body(Fp32Math());
  if (head_size <= 64) return body(TensorCoreMath<64>());
  body(TensorCoreMath<kLargestTensorCoreHead>());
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
  WithMath(math, attention.head_size, [&]<typename Math>(Math) {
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
  WithMath(math, attention.head_size, [&]<typename Math>(Math) {
    LaunchTiles<Math>(queue, QueryGradKernel<Math>, job, attention, Side::kQueries, 2);
    LaunchTiles<Math>(queue, KeyGradKernel<Math>, job, attention, Side::kKeys, 2);
  });
  if (terms)
    BiasBackward(queue, terms, Matrix::Dense(attention.bias_grad.data, DType::kF32, 1, bias_size));
}

}  // namespace shardkeep::cuda
