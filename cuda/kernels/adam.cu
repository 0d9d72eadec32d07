#include <cmath>
#include <type_traits>

#include "cuda/kernels/rows.cuh"
#include "cuda/kernels/training.h"
#include "train/device/adam_scalars.h"
#include "train/device/bf16.h"

namespace shardkeep::cuda {
namespace {

using train::AdamOptions;
using train::AdamScalars;

// Looks up the values of a train::Segments, for indices that never decrease.
class SegmentCursor {
 public:
  explicit SegmentCursor(const train::Segments& segments)
      : ends_(DataOf<int64_t>(segments.ends)), values_(DataOf<float>(segments.values)) {}

  __device__ __forceinline__ float ValueAt(int64_t index) {
    while (index >= end_) {
      end_ = *ends_++;
      value_ = *values_++;
    }
    return value_;
  }

 private:
  const int64_t* ends_;
  const float* values_;
  int64_t end_ = 0;
  float value_ = 0;
};

// Writes each block's weighted sum of squares to `by_block`. It sums in FP64, where the square of
// no finite FP32 overflows or vanishes.
__global__ void SumSquaresKernel(Chunks chunks, Rows x, SegmentCursor weights, double* by_block) {
  double sum = 0;
  chunks.ForEach([&](ChunkPlace at) {
    const Chunk values = x.Load(at);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const double weight = i < at.count ? weights.ValueAt(at.column + i) : 0;
      if (weight != 0) sum += weight * (double{values[i]} * values[i]);
    }
  });
  sum = ReduceBlock(sum, Plus());
  if (threadIdx.x == 0) by_block[blockIdx.x] = sum;
}

__global__ void AddUpKernel(const double* terms, int64_t count, double* total) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < count; i += kThreads) sum += terms[i];
  sum = ReduceBlock(sum, Plus());
  if (threadIdx.x == 0) *total += sum;
}

__global__ void PrepareAdamKernel(AdamOptions options, const double* squares, const double* divisor,
                                  AdamScalars* scalars) {
  *scalars = train::NextAdamScalars(options, scalars->step, sqrt(*squares), *divisor);
}

// A thread updates four elements at a time, which make one access of 128 bits in FP32, with no gaps
// between a warp's threads.
constexpr int kAdamWidth = 4;

template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T values[kWidth];
};

enum class Master : uint8_t { kWeightsThemselves, kNone, kStored, kRemainders };

struct AdamJob {
  AdamOptions options;
  float lr;
  const AdamScalars* scalars;
  int64_t size;
  int64_t packed_size;  // The number of elements that are updated kAdamWidth at a time.
  void* grads;
  float* exp_avg;
  float* exp_avg_sq;
  float* wide;  // The F32 weights or master weights.
  uint16_t* narrow;
  int16_t* remainders;
};

__device__ __forceinline__ float Lerp(float beta, float x, float y) {
  return fmaf(beta, y, fmaf(-beta, x, x));
}

// Updates one weight `p` and its moments. The intrinsics keep the compiler from fusing operations
// that Ops::Adam rounds separately.
__device__ __forceinline__ void Update(const AdamJob& job, const AdamScalars& scalars, float decay,
                                       float grad, float& p, float& m, float& v) {
  const AdamOptions& options = job.options;
  float g = __fmul_rn(grad, scalars.grad_scale);
  if (!options.decoupled_decay) g = __fadd_rn(g, __fmul_rn(decay, p));
  m = Lerp(options.beta1, g, m);
  v = Lerp(options.beta2, __fmul_rn(g, g), v);
  float u = __fdiv_rn(__fdiv_rn(m, scalars.correction1),
                      __fadd_rn(__fsqrt_rn(__fdiv_rn(v, scalars.correction2)), options.epsilon));
  if (options.decoupled_decay) u = __fadd_rn(u, __fmul_rn(decay, p));
  p = __fsub_rn(p, __fmul_rn(job.lr, u));
}

template <int kWidth, typename T>
__device__ __forceinline__ Pack<T, kWidth>& PackAt(T* vector, int64_t index) {
  return *reinterpret_cast<Pack<T, kWidth>*>(vector + index);
}

// Updates kWidth elements from index `at` on. All loads are issued before any is used.
template <Master kMaster, typename Grad, int kWidth>
__device__ __forceinline__ void UpdatePack(const AdamJob& job, const AdamScalars& scalars,
                                           SegmentCursor& decay, int64_t at) {
  constexpr bool kHasWide = kMaster == Master::kWeightsThemselves || kMaster == Master::kStored;
  const Pack<Grad, kWidth> grads = PackAt<kWidth>(static_cast<Grad*>(job.grads), at);
  Pack<float, kWidth> m = PackAt<kWidth>(job.exp_avg, at);
  Pack<float, kWidth> v = PackAt<kWidth>(job.exp_avg_sq, at);
  Pack<float, kWidth> wide = {};
  Pack<uint16_t, kWidth> narrow = {};
  Pack<int16_t, kWidth> remainders = {};
  if constexpr (kHasWide) wide = PackAt<kWidth>(job.wide, at);
  if constexpr (!kHasWide) narrow = PackAt<kWidth>(job.narrow, at);
  if constexpr (kMaster == Master::kRemainders) remainders = PackAt<kWidth>(job.remainders, at);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    float& p = wide.values[i];
    if constexpr (!kHasWide)
      p = __uint_as_float(JoinMaster({narrow.values[i], remainders.values[i]}));
    float grad = 0;
    if constexpr (std::is_same_v<Grad, float>) {
      grad = grads.values[i];
    } else {
      grad = LowBf16(grads.values[i]);
    }
    Update(job, scalars, decay.ValueAt(at + i), grad, p, m.values[i], v.values[i]);
    const SplitWeight split = SplitMaster(__float_as_uint(p));
    narrow.values[i] = kMaster == Master::kRemainders ? split.weight : train::RoundToBf16(p);
    remainders.values[i] = split.remainder;
  }
  PackAt<kWidth>(job.exp_avg, at) = m;
  PackAt<kWidth>(job.exp_avg_sq, at) = v;
  if constexpr (kHasWide) PackAt<kWidth>(job.wide, at) = wide;
  if constexpr (kMaster != Master::kWeightsThemselves) PackAt<kWidth>(job.narrow, at) = narrow;
  if constexpr (kMaster == Master::kRemainders) PackAt<kWidth>(job.remainders, at) = remainders;
}

template <Master kMaster, typename Grad>
__global__ void AdamKernel(AdamJob job, SegmentCursor decay) {
  const AdamScalars scalars = *job.scalars;
  if (scalars.skipped != 0) return;
  for (int64_t at = GridThread() * kAdamWidth; at < job.packed_size;
       at += GridThreads() * kAdamWidth) {
    UpdatePack<kMaster, Grad, kAdamWidth>(job, scalars, decay, at);
  }
  for (int64_t at = job.packed_size + GridThread(); at < job.size; at += GridThreads()) {
    UpdatePack<kMaster, Grad, 1>(job, scalars, decay, at);
  }
}

template <typename Grad>
auto AdamKernelFor(const train::AdamShard& shard) {
  if (shard.weights.dtype == DType::kF32) return AdamKernel<Master::kWeightsThemselves, Grad>;
  if (!shard.master) return AdamKernel<Master::kNone, Grad>;
  if (shard.master.dtype == DType::kF32) return AdamKernel<Master::kStored, Grad>;
  return AdamKernel<Master::kRemainders, Grad>;
}

bool StartsAtAPack(const Matrix& x) {
  return reinterpret_cast<uintptr_t>(x.data) % ByteCount(x.dtype, kAdamWidth) == 0;
}

}  // namespace

void AddSquares(Queue& queue, const Matrix& x, const train::Segments& weights, const Matrix& sum) {
  if (x.size() == 0) return;
  const Chunks chunks = {1, x.size()};
  const int64_t blocks = chunks.GridOn(queue).blocks;
  auto* const by_block = queue.Scratch<double>(blocks);
  Launch(queue, {blocks, kReductionBytes}, "starting the gradient's norm", SumSquaresKernel, chunks,
         x, SegmentCursor(weights), by_block);
  Launch(queue, {1, kReductionBytes}, "starting the gradient's norm", AddUpKernel, by_block, blocks,
         DataOf<double>(sum));
}

void PrepareAdam(Queue& queue, const AdamOptions& options, const Matrix& squares,
                 const Matrix& divisor, AdamScalars* scalars) {
  Launch(queue, {.blocks = 1, .threads = 1}, "starting Adam", PrepareAdamKernel, options,
         DataOf<double>(squares), DataOf<double>(divisor), scalars);
}

void Adam(Queue& queue, const AdamOptions& options, float lr, const AdamScalars* scalars,
          const train::AdamShard& shard) {
  const int64_t size = shard.weights.size();
  const bool packs = StartsAtAPack(shard.weights) && StartsAtAPack(shard.grads) &&
                     StartsAtAPack(shard.exp_avg) && StartsAtAPack(shard.exp_avg_sq) &&
                     StartsAtAPack(shard.master);
  const AdamJob job = {
      .options = options,
      .lr = lr,
      .scalars = scalars,
      .size = size,
      .packed_size = packs ? RoundDown(size, kAdamWidth) : 0,
      .grads = shard.grads.data,
      .exp_avg = DataOf<float>(shard.exp_avg),
      .exp_avg_sq = DataOf<float>(shard.exp_avg_sq),
      .wide = DataOf<float>(shard.weights.dtype == DType::kF32 ? shard.weights : shard.master),
      .narrow = DataOf<uint16_t>(shard.weights),
      .remainders = DataOf<int16_t>(shard.master)};
  Launch(queue, GridFor(queue, size, kThreads * kAdamWidth), "starting Adam",
         shard.grads.dtype == DType::kF32 ? AdamKernelFor<float>(shard)
                                          : AdamKernelFor<uint16_t>(shard),
         job, SegmentCursor(shard.weight_decay));
}

}  // namespace shardkeep::cuda
