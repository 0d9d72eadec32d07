#include "cuda/kernels/drop_mask.cuh"
#include "cuda/kernels/rows.cuh"
#include "cuda/kernels/training.h"

namespace shardkeep::cuda {
namespace {

using train::Nonlinearity;

__global__ void ConvertKernel(Chunks chunks, Rows from, Rows to) {
  chunks.ForEach([&](ChunkPlace at) { to.Store<true>(at, from.Load(at)); });
}

struct ValueAndSlope {
  float value;
  float slope;
};

// Returns x · sigmoid(z) and its slope in x, where `dz` is the slope of z.
__device__ __forceinline__ ValueAndSlope TimesSigmoid(float x, float z, float dz) {
  const float sigmoid = __fdividef(1, 1 + __expf(-z));
  const float value = x * sigmoid;
  return {value, value * (1 - sigmoid) * dz + sigmoid};
}

template <Nonlinearity kFunction>
__device__ __forceinline__ ValueAndSlope ValueAndSlopeAt(float x) {
  if constexpr (kFunction == Nonlinearity::kGelu) {
    constexpr float kRootOfHalf = 0.707106781F;
    constexpr float kDensityAtZero = 0.398942280F;
    const float below = 0.5F * erfcf(-x * kRootOfHalf);
    return {x * below, x * kDensityAtZero * __expf(-0.5F * x * x) + below};
  } else if constexpr (kFunction == Nonlinearity::kGeluTanh) {
    // (1 + tanh u) / 2 is computed as sigmoid(2u), which loses no precision where u is negative.
    constexpr float kLinear = 1.59576912F;  // This is 2 · sqrt(2 / pi).
    constexpr float kCubic = kLinear * 0.044715F;
    return TimesSigmoid(x, x * (kCubic * x * x + kLinear), 3 * kCubic * x * x + kLinear);
  } else if constexpr (kFunction == Nonlinearity::kSilu) {
    return TimesSigmoid(x, x, 1);
  } else {
    return {x < 0 ? 0 : x, x <= 0 ? 0.0F : 1.0F};
  }
}

template <Nonlinearity kFunction>
__device__ __forceinline__ void Apply(const Chunk& x, Chunk& values, Chunk& slopes) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const ValueAndSlope result = ValueAndSlopeAt<kFunction>(x[i]);
    values[i] = result.value;
    slopes[i] = result.slope;
  }
}

__device__ __forceinline__ void Apply(Nonlinearity function, const Chunk& x, Chunk& values,
                                      Chunk& slopes) {
  switch (function) {
    case Nonlinearity::kGelu:
      return Apply<Nonlinearity::kGelu>(x, values, slopes);
    case Nonlinearity::kGeluTanh:
      return Apply<Nonlinearity::kGeluTanh>(x, values, slopes);
    case Nonlinearity::kRelu:
      return Apply<Nonlinearity::kRelu>(x, values, slopes);
    case Nonlinearity::kSilu:
      return Apply<Nonlinearity::kSilu>(x, values, slopes);
  }
}

__global__ void ActivateKernel(Chunks chunks, train::Activation activation, Rows x, Rows y) {
  chunks.ForEach([&](ChunkPlace at) {
    Chunk values;
    Chunk slopes;
    Apply(activation.function, x.Load(at), values, slopes);
    y.Store(at, activation.gated ? values * x.Load(at.Shifted(chunks.columns)) : values);
  });
}

__global__ void ActivateBackwardKernel(Chunks chunks, train::Activation activation, Rows x, Rows dy,
                                       Rows dx) {
  chunks.ForEach([&](ChunkPlace at) {
    Chunk values;
    Chunk slopes;
    Chunk grad = dy.Load(at);
    Apply(activation.function, x.Load(at), values, slopes);
    if (activation.gated) {
      const ChunkPlace up = at.Shifted(chunks.columns);
      const Chunk factors = x.Load(up);
      dx.Store(up, grad * values);
      grad = grad * factors;
    }
    dx.Store(at, grad * slopes);
  });
}

__global__ void DropAndAddKernel(Chunks chunks, Rows x, Rows bias, DropMask mask,
                                 int64_t first_column, Rows residual, Rows y) {
  chunks.ForEach([&](ChunkPlace at) {
    Chunk values = x.Load(at);
    if (bias) values = values + bias.Load(at.InRow(0));
    if (mask.drops()) {
      const int64_t block = (first_column + at.column) / kChunk;
      uint32_t bits = mask.KeptBits(at.row, 0, block);
      if (first_column % kChunk != 0) {
        bits = (mask.KeptBits(at.row, 0, block + 1) << kChunk | bits) >> first_column % kChunk;
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] = __fmul_rn(values[i], mask.Factor(bits, i));
    }
    y.Store(at, residual ? residual.Load(at) + values : values);
  });
}

__global__ void ScaleKernel(Chunks chunks, Rows x, float factor, const float* row_factors) {
  chunks.ForEach([&](ChunkPlace at) {
    const float own = row_factors != nullptr ? factor * row_factors[at.row] : factor;
    Chunk values = x.Load(at);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] *= own;
    x.Store(at, values);
  });
}

// Implements Ops::Rotate. Each row of `halves` is the first half of one head of one token.
__global__ void RotateKernel(Chunks halves, int64_t heads, Rows x, const int32_t* positions,
                             Rows table, float sign) {
  halves.ForEach([&](ChunkPlace in_half) {
    const int64_t half = halves.columns;
    const int64_t row = in_half.row / heads;
    const ChunkPlace angle = in_half.InRow(positions[row]);
    const ChunkPlace at = in_half.InRow(row).Shifted(in_half.row % heads * 2 * half);
    const Chunk cosines = table.Load(angle);
    const Chunk sines = table.Load(angle.Shifted(half));
    Chunk a = x.Load(at);
    Chunk b = x.Load(at.Shifted(half));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float turned = a[i] * cosines[i] - b[i] * (sign * sines[i]);
      b[i] = b[i] * cosines[i] + a[i] * (sign * sines[i]);
      a[i] = turned;
    }
    x.Store(at, a);
    x.Store(at.Shifted(half), b);
  });
}

struct Factor {
  Rows rows;
  bool is_transposed;

  __device__ float operator()(int64_t i, int64_t j) const {
    return is_transposed ? rows.Get(j, i) : rows.Get(i, j);
  }
};

__global__ void PlainMatMulKernel(int64_t rows, int64_t columns, int64_t depth, Factor a, Factor b,
                                  Rows bias, bool accumulate, Rows out) {
  for (int64_t i = GridThread(); i < rows * columns; i += GridThreads()) {
    const int64_t row = i / columns;
    const int64_t column = i % columns;
    float sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum = fmaf(a(row, k), b(k, column), sum);
    if (bias) sum += bias.Get(0, column);
    out.Set(row, column, accumulate ? out.Get(row, column) + sum : sum);
  }
}

}  // namespace

void Convert(Queue& queue, const Matrix& from, const Matrix& to) {
  const Chunks chunks = {to.rows, to.columns};
  Launch(queue, chunks.GridOn(queue), "converting a dtype", ConvertKernel, chunks, from, to);
}

void Activate(Queue& queue, train::Activation activation, const Matrix& x, const Matrix& y) {
  const Chunks chunks = {y.rows, y.columns};
  Launch(queue, chunks.GridOn(queue), "starting an activation", ActivateKernel, chunks, activation,
         x, y);
}

void ActivateBackward(Queue& queue, train::Activation activation, const Matrix& x, const Matrix& dy,
                      const Matrix& dx) {
  const Chunks chunks = {dy.rows, dy.columns};
  Launch(queue, chunks.GridOn(queue), "starting an activation's gradient", ActivateBackwardKernel,
         chunks, activation, x, dy, dx);
}

void DropAndAdd(Queue& queue, const Matrix& x, const Matrix& bias, const train::Dropout& dropout,
                const Matrix& residual, const Matrix& y) {
  const Chunks chunks = {y.rows, y.columns};
  Launch(queue, chunks.GridOn(queue), "starting dropout", DropAndAddKernel, chunks, x, bias,
         DropMask(dropout), dropout.first_column, residual, y);
}

void Scale(Queue& queue, const Matrix& x, float factor, const Matrix& row_factors) {
  const Chunks chunks = {x.rows, x.columns};
  Launch(queue, chunks.GridOn(queue), "starting to scale rows", ScaleKernel, chunks, x, factor,
         DataOf<float>(row_factors));
}

void Rotate(Queue& queue, const Matrix& x, const Matrix& positions, const Matrix& table,
            bool back) {
  if (x.size() == 0) return;
  const int64_t heads = x.columns / table.columns;
  const Chunks halves = {x.rows * heads, table.columns / 2};
  Launch(queue, halves.GridOn(queue), "starting a rotation", RotateKernel, halves, heads, x,
         DataOf<int32_t>(positions), table, back ? -1.0F : 1.0F);
}

void PlainMatMul(Queue& queue, const train::Product& product, const Matrix& out) {
  Launch(queue, GridFor(queue, out.size(), kThreads), "starting a product", PlainMatMulKernel,
         out.rows, out.columns, product.transpose_a ? product.a.rows : product.a.columns,
         Factor{product.a, product.transpose_a}, Factor{product.b, product.transpose_b},
         product.bias, product.accumulate, out);
}

}  // namespace shardkeep::cuda
