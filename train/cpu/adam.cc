#include <algorithm>
#include <cmath>

#include "train/cpu/cpu_ops.h"
#include "train/device/adam_scalars.h"

namespace shardkeep::train {
namespace {

constexpr int64_t kChunk = 8192;

// Calls body(part, value) for each part of `range` that lies in one of the `segments`, with that
// segment's value.
template <typename Body>
void ForSegments(const Segments& segments, Range range, const Body& body) {
  const int64_t* ends = RowOf<int64_t>(segments.ends);
  int64_t i = std::upper_bound(ends, ends + segments.ends.size(), range.begin) - ends;
  for (int64_t begin = range.begin; begin < range.end; ++i) {
    const int64_t end = std::min(ends[i], range.end);
    body(Range{begin, end}, RowOf<float>(segments.values)[i]);
    begin = end;
  }
}

// Returns a pointer to element `index` of `vector`, or null if `vector` is absent or does not have
// the given `dtype`.
template <typename T>
T* ElementIf(const Matrix& vector, DType dtype, int64_t index) {
  return vector && vector.dtype == dtype ? RowOf<T>(vector) + index : nullptr;
}

}  // namespace

void CpuOps::AddSquares(const Matrix& x, const Segments& weights, const Matrix& sum) {
  const int64_t chunks = CeilDiv(x.size(), kChunk);
  auto* sums = Shared().Take<double>(chunks);
  pool_.ForEach(chunks, kChunk, [&](int64_t chunk, Scratch& scratch) {
    sums[chunk] = 0;
    ForSegments(weights, NthRun(chunk, kChunk, x.size()), [&](Range range, float weight) {
      if (weight == 0) return;
      scratch.Reset();
      const float* values = Read(kernels_, x, {0, range}, scratch);
      sums[chunk] += weight * kernels_.sum_squares(values, range.size());
    });
  });
  for (int64_t chunk = 0; chunk < chunks; ++chunk) *RowOf<double>(sum) += sums[chunk];
}

void CpuOps::PrepareAdam(const AdamOptions& options, const Matrix& squares, const Matrix& divisor,
                         AdamScalars* scalars) {
  *scalars = NextAdamScalars(options, scalars->step, std::sqrt(*RowOf<double>(squares)),
                             *RowOf<double>(divisor));
}

void CpuOps::Adam(const AdamOptions& options, float lr, const AdamScalars* scalars,
                  const AdamShard& shard) {
  if (scalars->skipped != 0) return;
  const int64_t size = shard.weights.size();
  const Matrix& master = shard.weights.dtype == DType::kF32 ? shard.weights : shard.master;
  pool_.ForEach(CeilDiv(size, kChunk), kChunk, [&](int64_t chunk, Scratch&) {
    ForSegments(shard.weight_decay, NthRun(chunk, kChunk, size), [&](Range range, float decay) {
      const int64_t at = range.begin;
      kernels_.adam(options, *scalars,
                    {.count = range.size(),
                     .lr = lr,
                     .decay = decay,
                     .grads = ElementIf<float>(shard.grads, DType::kF32, at),
                     .bf16_grads = ElementIf<uint16_t>(shard.grads, DType::kBF16, at),
                     .weights = ElementIf<float>(master, DType::kF32, at),
                     .bf16_weights = ElementIf<uint16_t>(shard.weights, DType::kBF16, at),
                     .remainders = ElementIf<uint16_t>(master, DType::kI16, at),
                     .exp_avg = RowOf<float>(shard.exp_avg) + at,
                     .exp_avg_sq = RowOf<float>(shard.exp_avg_sq) + at});
    });
  });
}

}  // namespace shardkeep::train
