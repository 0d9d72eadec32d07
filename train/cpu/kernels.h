// The inner loops of the CPU back end, which simd/ compiles once for each instruction set. They run
// on one thread, and on FP32 unless they say otherwise. An output may be the same as an input.
#pragma once

#include <cstdint>

#include "train/device/ops.h"
#include "train/device/philox.h"

namespace shardkeep::train {

// The products work on strips of this many rows, and on panels of Kernels::panel_columns.
inline constexpr int64_t kStripRows = 6;

// out = start + a · b, for operands that are in the cache.
struct BlockProduct {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  const float* a = nullptr;
  int64_t a_row_stride = 0;
  int64_t a_depth_stride = 0;
  const float* b = nullptr;  // Its last panel is read whole.
  int64_t b_depth_stride = 0;
  int64_t b_panel_stride = 0;
  const float* start = nullptr;  // Optional.
  int64_t start_stride = 0;
  float* out = nullptr;
  int64_t out_stride = 0;
  // Optional: memory to bring into the cache meanwhile, a step for each unit of depth of each
  // panel.
  const float* upcoming = nullptr;
  int64_t upcoming_step_bytes = 0;
};

// Scores of attention with a row for each key and a column for each query, so that nothing is
// summed across the lanes of a vector. `width` is whole panels, and the size of every array that
// has a value for each query.
struct ScoreTile {
  float* scores = nullptr;
  int64_t keys = 0;
  int64_t width = 0;
};

// Dropout's mask for a ScoreTile.
struct TileMask {
  MaskRow row;  // Its sample and position are those below.
  const uint32_t* samples = nullptr;
  const uint32_t* positions = nullptr;
  int64_t first_key = 0;  // A multiple of 8.
};

// Dropout's rate, as the kernels use it.
struct Keep {
  uint32_t threshold = 0;
  float factor = 1;

  static Keep AtRate(float rate) { return {DropThreshold(rate), 1 / (1 - rate)}; }
};

struct NormRow {
  int64_t count = 0;
  bool centered = true;
  const float* x = nullptr;
  const float* weight = nullptr;
  float* statistics = nullptr;
};

// A stretch of an AdamShard with one decay. Of the pointers to one thing, those not in use are
// null.
struct AdamRun {
  int64_t count = 0;
  float lr = 0;
  float decay = 0;
  const float* grads = nullptr;
  const uint16_t* bf16_grads = nullptr;
  float* weights = nullptr;  // The master weights, if `bf16_weights` is there too.
  uint16_t* bf16_weights = nullptr;
  uint16_t* remainders = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
};

struct Kernels {
  const char* name;
  int64_t panel_columns;

  void (*multiply)(const BlockProduct& product);
  // From F32 or BF16 to [panel][row][column], with zeros after the last column. A panel is
  // kStripRows or panel_columns wide.
  void (*pack)(const Matrix& from, int64_t width, float* to);
  // From F32 or BF16.
  void (*transpose)(const Matrix& from, float* to, int64_t to_stride);

  void (*widen)(const uint16_t* from, int64_t count, float* to);
  void (*narrow)(const float* from, int64_t count, uint16_t* to);
  void (*add)(const float* a, const float* b, int64_t count, float* sum);
  void (*scale)(const float* x, float factor, int64_t count, float* y);
  float (*dot)(const float* a, const float* b, int64_t count);
  double (*sum_squares)(const float* x, int64_t count);
  void (*rotate)(const float* cosines, const float* sines, float sign, int64_t half, float* head);
  // `first_column` is a multiple of 8.
  void (*drop)(const MaskRow& row, int64_t first_column, Keep keep, const float* x, int64_t count,
               float* y);

  // `bias` is optional.
  void (*normalize)(const NormRow& row, float epsilon, const float* bias, float* y);
  // Adds to all three.
  void (*normalize_backward)(const NormRow& row, const float* dy, float* dx, float* weight_grad,
                             float* bias_grad);

  // `up` and `dup` are null without a gate.
  void (*activate)(Nonlinearity function, const float* x, const float* up, int64_t count, float* y);
  void (*activate_backward)(Nonlinearity function, const float* x, const float* up, const float* dy,
                            int64_t count, float* dx, float* dup);

  // Passes over NaN.
  float (*largest)(const float* x, int64_t count);
  // Of exp(x - shift).
  float (*sum_exp)(const float* x, float shift, int64_t count);
  void (*scaled_exp)(const float* x, float shift, float factor, int64_t count, float* y);

  // Raises `largest` to cover the tile, replaces the scores by exp(score - largest) and adds these
  // to `sums`. What `sums` and the `out_rows` rows of `out` hold is rescaled to the new `largest`.
  void (*softmax_step)(const ScoreTile& tile, float* largest, float* sums, float* out,
                       int64_t out_rows);
  // Sets `factors`, shaped like the tile, to 0 or keep.factor.
  void (*draw_mask)(const ScoreTile& tile, const TileMask& mask, Keep keep, float* factors);
  void (*multiply_elements)(const float* a, const float* b, int64_t count, float* product);
  // Replaces the scores by the probabilities after dropout, and their gradients `grads` by those of
  // the scores. `dots` is out · dout for each query. `factors` is optional.
  void (*softmax_backward)(const ScoreTile& tile, const float* log_sums, const float* dots,
                           const float* factors, float* grads);

  void (*adam)(const AdamOptions& options, const AdamScalars& scalars, const AdamRun& run);
};

namespace portable {
extern const Kernels kKernels;
}

// With FMA. On x86-64 only.
namespace avx2 {
extern const Kernels kKernels;
}

}  // namespace shardkeep::train
