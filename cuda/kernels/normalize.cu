// LayerNorm, RMSNorm and the sums of columns that their gradients need. A warp normalizes one row,
// and finds it in the cache on each pass after the first.
#include "cuda/kernels/rows.cuh"
#include "cuda/kernels/training.h"

namespace shardkeep::cuda {
namespace {

struct NormedRows {
  explicit NormedRows(const train::Normalization& norm)
      : x(norm.x),
        weight(norm.weight),
        statistics(DataOf<float>(norm.statistics)),
        rows(norm.x.rows),
        columns(norm.x.columns),
        is_centered(norm.kind == train::NormKind::kLayer) {}

  Rows x;
  Rows weight;
  float* statistics;
  int64_t rows;
  int64_t columns;
  bool is_centered;
};

// Returns the chunk of `x` at `at`, normalized by `mean` and `inverse`. Elements beyond the row's
// end are zero.
__device__ __forceinline__ Chunk LoadNormal(const Rows& x, ChunkPlace at, float mean,
                                            float inverse) {
  Chunk values = x.Load(at);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = i < at.count ? (values[i] - mean) * inverse : 0;
  return values;
}

__global__ void NormalizeKernel(NormedRows norm, float epsilon, Rows bias, Rows y) {
  const auto count = static_cast<float>(norm.columns);
  for (int64_t row = GridWarp(); row < norm.rows; row += GridWarps()) {
    float mean = 0;
    if (norm.is_centered) {
      ForChunksOfRow<kLanes>(row, norm.columns,
                             [&](ChunkPlace at) { mean += SumOf(norm.x.Load(at)); });
      mean = ReduceLanes(mean, Plus()) / count;
    }
    float squares = 0;
    ForChunksOfRow<kLanes>(row, norm.columns, [&](ChunkPlace at) {
      const Chunk centered = LoadNormal(norm.x, at, mean, 1);
      squares += SumOf(centered * centered);
    });
    const float inverse = 1 / sqrtf(ReduceLanes(squares, Plus()) / count + epsilon);
    if (Lane() == 0) {
      norm.statistics[2 * row] = mean;
      norm.statistics[2 * row + 1] = inverse;
    }
    ForChunksOfRow<kLanes>(row, norm.columns, [&](ChunkPlace at) {
      const Chunk scaled = LoadNormal(norm.x, at, mean, inverse) * norm.weight.Load(at.InRow(0));
      y.Store(at, bias ? scaled + bias.Load(at.InRow(0)) : scaled);
    });
  }
}

__global__ void NormalizeBackwardKernel(NormedRows norm, Rows dy, Rows dx) {
  const auto count = static_cast<float>(norm.columns);
  for (int64_t row = GridWarp(); row < norm.rows; row += GridWarps()) {
    const float mean = norm.statistics[2 * row];
    const float inverse = norm.statistics[2 * row + 1];
    float through_mean = 0;
    float through_variance = 0;
    ForChunksOfRow<kLanes>(row, norm.columns, [&](ChunkPlace at) {
      const Chunk grad = dy.Load(at) * norm.weight.Load(at.InRow(0));
      through_mean += SumOf(grad);
      through_variance += SumOf(grad * LoadNormal(norm.x, at, mean, inverse));
    });
    through_mean = norm.is_centered ? ReduceLanes(through_mean, Plus()) / count : 0;
    through_variance = ReduceLanes(through_variance, Plus()) / count;
    ForChunksOfRow<kLanes>(row, norm.columns, [&](ChunkPlace at) {
      const Chunk grad = dy.Load(at) * norm.weight.Load(at.InRow(0));
      const Chunk normal = LoadNormal(norm.x, at, mean, inverse);
      Chunk sum = dx.Load(at);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        sum[i] += inverse * (grad[i] - through_mean - normal[i] * through_variance);
      }
      dx.Store(at, sum);
    });
  }
}

// Rows are summed in groups of this many, and then the groups are summed. The size does not depend
// on the GPU, so ranks that repeat a sum get the same bits.
constexpr int64_t kGroupRows = 128;
constexpr int kStripColumns = kLanes * kChunk;
static_assert(kStripColumns == kThreads);

struct ColumnSums {
  Rows values;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t group_rows = 0;
  // These two outputs are optional, and have a row for each group. `plain` gets the sums of the
  // values.
  Rows plain;
  Rows weighted;  // The sums of the values times the normalized `x`.
  bool accumulate = false;
  Rows x;
  const float* statistics = nullptr;
};

// Each block sums kStripColumns columns of one group of rows, and its warps take turns at the rows.
__global__ void SumColumnsKernel(ColumnSums job) {
  const int64_t strips = CeilDiv(job.columns, kStripColumns);
  const int64_t group = blockIdx.x / strips;
  const int64_t first_column = blockIdx.x % strips * kStripColumns;
  const int64_t end = Least(job.rows, (group + 1) * job.group_rows);
  const ChunkPlace columns = ChunkAt(0, first_column + Lane() * kChunk, job.columns);
  Chunk plain;
  Chunk weighted;
  for (int64_t row = group * job.group_rows + Warp(); row < end && columns.count > 0;
       row += kWarps) {
    const ChunkPlace at = columns.InRow(row);
    const Chunk values = job.values.Load(at);
    plain = plain + values;
    if (!job.weighted) continue;
    weighted = weighted +
               values * LoadNormal(job.x, at, job.statistics[2 * row], job.statistics[2 * row + 1]);
  }
  Shared<Chunk>()[threadIdx.x] = plain;
  Shared<Chunk>()[kThreads + threadIdx.x] = weighted;
  __syncthreads();

  const int64_t column = first_column + threadIdx.x;
  const auto finish = [&](const Rows& out, const float* by_warp) {
    if (!out || column >= job.columns) return;
    float sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += by_warp[warp * kStripColumns + threadIdx.x];
    out.Set(group, column, job.accumulate ? out.Get(group, column) + sum : sum);
  };
  finish(job.plain, Shared<float>());
  finish(job.weighted, Shared<float>() + kThreads * kChunk);
}

void SumColumns(Queue& queue, const ColumnSums& job) {
  const Grid grid = {CeilDiv(job.rows, job.group_rows) * CeilDiv(job.columns, kStripColumns),
                     2 * kThreads * sizeof(Chunk)};
  Launch(queue, grid, "starting a sum of rows", SumColumnsKernel, job);
}

// Adds the sum of all rows of `values` to the vector `plain`, and the sum of those rows times the
// normalized `norm.x` to `weighted`. Either vector may be absent.
void AddColumnSums(Queue& queue, const Matrix& values, const Matrix& plain, const Matrix& weighted,
                   const train::Normalization& norm) {
  if (values.size() == 0) return;
  const int64_t groups = CeilDiv(values.rows, kGroupRows);
  const int64_t columns = values.columns;
  ColumnSums job = {values,     values.rows, columns,
                    kGroupRows, plain,       weighted,
                    true,       norm.x,      DataOf<float>(norm.statistics)};
  if (groups == 1) return SumColumns(queue, job);

  const Matrix sums =
      Matrix::Dense(queue.Scratch<float>(2 * groups * columns), DType::kF32, 2 * groups, columns);
  job.plain = plain ? sums.Rows(0, groups) : Matrix();
  job.weighted = weighted ? sums.Rows(groups, groups) : Matrix();
  job.accumulate = false;
  SumColumns(queue, job);
  if (plain) SumColumns(queue, {job.plain, groups, columns, groups, plain, {}, true});
  if (weighted) SumColumns(queue, {job.weighted, groups, columns, groups, weighted, {}, true});
}

}  // namespace

void BiasBackward(Queue& queue, const Matrix& dy, const Matrix& bias_grad) {
  AddColumnSums(queue, dy, bias_grad, {}, {});
}

void Normalize(Queue& queue, const train::Normalization& norm, const Matrix& y) {
  if (y.size() == 0) return;
  Launch(queue, GridFor(queue, y.rows, kWarps), "starting a norm", NormalizeKernel,
         NormedRows(norm), norm.epsilon, norm.bias, y);
}

void NormalizeBackward(Queue& queue, const train::Normalization& norm, const Matrix& dy,
                       const Matrix& dx, const Matrix& weight_grad, const Matrix& bias_grad) {
  if (dy.size() == 0) return;
  Launch(queue, GridFor(queue, dy.rows, kWarps), "starting a norm's gradient",
         NormalizeBackwardKernel, NormedRows(norm), dy, dx);
  AddColumnSums(queue, dy, bias_grad, weight_grad, norm);
}

}  // namespace shardkeep::cuda
