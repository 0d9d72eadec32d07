// The inner loops of the CPU back end, which simd/ compiles once for each instruction set. They run
// on one thread, and on FP32 unless they say otherwise. An output may be the same array as an
// input.
#pragma once

#include <cstdint>

#include "train/device/ops.h"
#include "train/device/philox.h"

namespace shardkeep::train {

// A matrix product works on strips of this many rows of `a`, and on panels of
// Kernels::panel_columns columns of `b`.
inline constexpr int64_t kStripRows = 6;

// The operands of out = start + a · b, for blocks that are small enough to be in the cache.
struct BlockProduct {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  const float* a = nullptr;
  int64_t a_row_stride = 0;
  int64_t a_depth_stride = 0;
  const float* b = nullptr;  // The kernel reads the last panel of `b` whole, even beyond `columns`.
  int64_t b_depth_stride = 0;
  int64_t b_panel_stride = 0;
  const float* start = nullptr;  // The values to add the product to, or null for zeros.
  int64_t start_stride = 0;
  float* out = nullptr;
  int64_t out_stride = 0;
  // Memory to prefetch during the product, or null. The kernel advances through it by
  // `upcoming_step_bytes` for each unit of depth of each panel.
  const float* upcoming = nullptr;
  int64_t upcoming_step_bytes = 0;
};

// A tile of attention scores, with a row for each key and a column for each query, so that nothing
// is summed across the lanes of a vector. `width` is a whole number of panels, and is also the size
// of every array that has a value for each query.
struct ScoreTile {
  float* scores = nullptr;
  int64_t keys = 0;
  int64_t width = 0;
};

// The inputs that decide the dropout mask of a ScoreTile.
struct TileMask {
  MaskRow row;  // Its sample and position are unused: each query has its own in the two arrays.
  const uint32_t* samples = nullptr;
  const uint32_t* positions = nullptr;
  // The index of the tile's first key in its sequence, which is a multiple of 8.
  int64_t first_key = 0;
};

// A dropout rate as the kernels use it. An element whose 16 random bits are less than `threshold`
// is dropped, and any other is multiplied by `factor`.
struct Keep {
  uint32_t threshold = 0;
  float factor = 1;

  static Keep AtRate(float rate) { return {DropThreshold(rate), 1 / (1 - rate)}; }
};

// One row of a LayerNorm, or of an RMSNorm if `centered` is false. `statistics` holds the row's
// mean and 1 / deviation.
struct NormRow {
  int64_t count = 0;
  bool centered = true;
  const float* x = nullptr;
  const float* weight = nullptr;
  float* statistics = nullptr;
};

// Consecutive elements of an AdamShard that have the same weight decay. Where a value has a pointer
// for each dtype, the pointer that is not in use is null.
struct AdamRun {
  int64_t count = 0;
  float lr = 0;
  float decay = 0;
  const float* grads = nullptr;
  const uint16_t* bf16_grads = nullptr;
  // The F32 weights, which are the master weights if `bf16_weights` is set too.
  float* weights = nullptr;
  uint16_t* bf16_weights = nullptr;
  uint16_t* remainders = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
};

// The table of inner loops for one instruction set.
struct Kernels {
  const char* name;
  int64_t panel_columns;

  void (*multiply)(const BlockProduct& product);
  // Copies an F32 or BF16 matrix to the layout [panel][row][column], with zeros after the last
  // column. Each panel is `width` columns wide, which is kStripRows or panel_columns.
  void (*pack)(const Matrix& from, int64_t width, float* to);
  // Writes the transpose of an F32 or BF16 matrix as floats.
  void (*transpose)(const Matrix& from, float* to, int64_t to_stride);

  void (*widen)(const uint16_t* from, int64_t count, float* to);
  void (*narrow)(const float* from, int64_t count, uint16_t* to);
  void (*add)(const float* a, const float* b, int64_t count, float* sum);
  void (*scale)(const float* x, float factor, int64_t count, float* y);
  float (*dot)(const float* a, const float* b, int64_t count);
  double (*sum_squares)(const float* x, int64_t count);
  void (*rotate)(const float* cosines, const float* sines, float sign, int64_t half, float* head);
  // Applies dropout to `count` elements of a row, from column `first_column` of the mask, which
  // must be a multiple of 8.
  void (*drop)(const MaskRow& row, int64_t first_column, Keep keep, const float* x, int64_t count,
               float* y);

  // Writes the normalized row to `y`, and sets `row.statistics`. `bias` may be null.
  void (*normalize)(const NormRow& row, float epsilon, const float* bias, float* y);
  // Adds the row's gradients to `dx`, `weight_grad` and `bias_grad`.
  void (*normalize_backward)(const NormRow& row, const float* dy, float* dx, float* weight_grad,
                             float* bias_grad);

  // These compute y = function(x) · up and its gradients. Without a gate, `up` and `dup` are null.
  void (*activate)(Nonlinearity function, const float* x, const float* up, int64_t count, float* y);
  void (*activate_backward)(Nonlinearity function, const float* x, const float* up, const float* dy,
                            int64_t count, float* dx, float* dup);

  // Returns the largest element of `x`, ignoring NaN.
  float (*largest)(const float* x, int64_t count);
  // Returns the sum of exp(x - shift).
  float (*sum_exp)(const float* x, float shift, int64_t count);
  void (*scaled_exp)(const float* x, float shift, float factor, int64_t count, float* y);

  // Takes one step of an online softmax. It raises `largest` to cover the tile, replaces the scores
  // by exp(score - largest), and adds these to `sums`. What `sums` and the `out_rows` rows of `out`
  // held before is rescaled to the new `largest`.
  void (*softmax_step)(const ScoreTile& tile, float* largest, float* sums, float* out,
                       int64_t out_rows);
  // Sets each element of `factors`, which is shaped like the tile, to 0 if dropout drops it, and
  // otherwise to keep.factor.
  void (*draw_mask)(const ScoreTile& tile, const TileMask& mask, Keep keep, float* factors);
  void (*multiply_elements)(const float* a, const float* b, int64_t count, float* product);
  // Replaces the tile's scores by the probabilities after dropout, and the probabilities' gradients
  // in `grads` by those of the scores. `dots` is out · dout for each query. `factors` is null if
  // there is no dropout.
  void (*softmax_backward)(const ScoreTile& tile, const float* log_sums, const float* dots,
                           const float* factors, float* grads);

  void (*adam)(const AdamOptions& options, const AdamScalars& scalars, const AdamRun& run);
};

namespace portable {
extern const Kernels kKernels;
}

// These kernels need AVX2 and FMA, and exist only on x86-64.
namespace avx2 {
extern const Kernels kKernels;
}

}  // namespace shardkeep::train
