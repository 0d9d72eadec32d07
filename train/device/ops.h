// The arithmetic of a training step, as every back end provides it.
//
// A call queues work on the device's compute stream and may return before that has run. Operands
// are in device memory, may have any stride unless they are vectors, and may be empty. Unless a
// comment says otherwise they share one dtype, F32 or BF16, and outputs overlap no input.
// Arithmetic is FP32, and each output is rounded once. A parameter's gradient is added to, and may
// be F32 beside BF16 operands.
//
// Equal inputs give equal bits: sums have a fixed order. Except in MatMul, that order does not
// depend on the number of threads either, so ranks that repeat a computation stay equal.
#pragma once

#include <cstdint>

#include "train/device/matrix.h"

namespace shardkeep::train {

// out = a · b + bias, or out += a · b. `out` may be F32 beside BF16 operands.
struct Product {
  Matrix a;
  Matrix b;
  bool transpose_a = false;
  bool transpose_b = false;
  Matrix bias;  // Optional: added to each row. Not with `accumulate`.
  bool accumulate = false;
};

enum class NormKind : uint8_t { kLayer, kRms };

struct Normalization {
  NormKind kind = NormKind::kLayer;
  float epsilon = 0;
  Matrix x;
  Matrix weight;
  Matrix bias;        // Optional.
  Matrix statistics;  // F32 [rows, 2], dense: the mean (0 for kRms) and 1 / deviation.
};

enum class Nonlinearity : uint8_t { kGelu, kGeluTanh, kRelu, kSilu };

// If gated, x is [gate | up], twice as wide as the output, which is f(gate) · up.
struct Activation {
  Nonlinearity function = Nonlinearity::kGelu;
  bool gated = false;
};

// Keeps what IsKept of philox.h keeps, times 1 / (1 - rate). With a rate of 0 nothing else is read.
struct Dropout {
  float rate = 0;  // Less than 1.
  uint64_t key = 0;
  uint16_t site = 0;
  Matrix samples;    // I32 vector: for each row, the low bits of its sample's number in the run.
  Matrix positions;  // I32 vector: for each row, its place in that sample.
  int64_t first_column = 0;  // For DropAndAdd: where its operands lie in the mask.
};

// softmax(scale · q kᵀ) v within each sequence, in memory that is linear in its length. Query head
// h uses key/value head h / (heads / kv_heads). A query that may see no key gives zeros. For tensor
// cores, a back end may round the probabilities of BF16 operands, and their gradients, to BF16.
struct Attention {
  Matrix q;  // [tokens, heads · head_size]
  Matrix k;  // [keys, kv_heads · head_size]
  Matrix v;  // Likewise.
  int64_t head_size = 0;
  float scale = 1;
  bool causal = true;      // A query sees the keys up to its position.
  Matrix offsets;          // I32 vector: the first row of each sequence, and then `tokens`.
  int64_t max_length = 0;  // No sequence is longer.
  // The same two for the rows of `k` and `v`, if those are not the queries' own.
  Matrix key_offsets;
  int64_t max_key_length = 0;
  // Optional I32 vector, which does not fall within a sequence: where each query stands among the
  // sequence's keys. Without it, that is its index among the queries.
  Matrix positions;
  // Optional F32 [heads, 2 · reach + 1], dense, with a reach of at least 1. A score gets column
  // reach + clamp(key's index - query's position, -reach, reach) added, after the scale.
  Matrix bias;
  Matrix bias_grad;  // Likewise. Backward adds to it.
  Matrix key_mask;   // Optional I32 vector: no query sees the rows where it is 0.
  // Of the probabilities. A mask's column is the key's index in its sequence, and its head is
  // `first_head` + h.
  Dropout dropout;
  int64_t first_head = 0;
  Matrix log_sums;  // F32 [tokens, heads], dense. Forward writes it for backward.

  const Matrix& offsets_of_keys() const { return key_offsets ? key_offsets : offsets; }
  int64_t most_keys() const { return key_offsets ? max_key_length : max_length; }
};

// Rows [first_id, first_id + table.rows) of an embedding.
struct Lookup {
  Matrix ids;  // I32 vector. One outside these rows stands for zeros.
  int64_t first_id = 0;
  Matrix table;
};

inline constexpr int32_t kNoLabel = -100;

// The columns of the logits that one rank has.
struct LogitShard {
  Matrix logits;
  int64_t first_id = 0;
  int64_t real_columns = 0;  // The rest is padding, whatever it holds. May be 0.
  Matrix labels;             // I32 vector. kNoLabel leaves a row out of the loss.
};

inline constexpr int64_t kSoftmaxStatistics = 3;

// A function of the index in a vector: values[i] holds from ends[i - 1], or 0, up to ends[i].
struct Segments {
  Matrix ends;    // I64 vector, ascending. The last is the vector's size.
  Matrix values;  // F32 vector.
};

struct AdamOptions {
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  bool decoupled_decay = true;  // AdamW. Otherwise the decay is added to the gradient.
  bool bias_correction = true;
  float max_grad_norm = 0;  // 0 does not clip.
};

// What decides a step. It lives in device memory, so that the host need not wait for it.
struct AdamScalars {
  int64_t step = 0;  // Updates so far, skipped ones not counted.
  float grad_scale = 1;
  float correction1 = 1;
  float correction2 = 1;
  float grad_norm = 0;  // Before clipping.
  int64_t skipped = 0;  // 1 if the norm is not finite.
};

// One rank's share of a bucket: vectors of one size.
struct AdamShard {
  Matrix weights;  // F32 or BF16.
  Matrix grads;    // F32 or BF16.
  Matrix exp_avg;  // F32, as is the next.
  Matrix exp_avg_sq;
  Matrix master;  // Beside BF16 weights, optional: F32 master weights, or I16 remainders (bf16.h).
  Segments weight_decay;
};

class Ops {
 public:
  virtual ~Ops() = default;

  // Of any dtype.
  virtual void Zero(const Matrix& x) = 0;

  // Between equal dtypes of any kind, or between F32 and BF16.
  virtual void Copy(const Matrix& from, const Matrix& to) = 0;

  virtual void MatMul(const Product& product, const Matrix& out) = 0;

  // Adds the sum of the rows of `dy`.
  virtual void BiasBackward(const Matrix& dy, const Matrix& bias_grad) = 0;

  virtual void Normalize(const Normalization& norm, const Matrix& y) = 0;
  // Adds to `dx` too, which so takes the gradient of a residual connection along.
  virtual void NormalizeBackward(const Normalization& norm, const Matrix& dy, const Matrix& dx,
                                 const Matrix& weight_grad, const Matrix& bias_grad) = 0;

  virtual void Activate(Activation activation, const Matrix& x, const Matrix& y) = 0;
  // `dx` may be `x`.
  virtual void ActivateBackward(Activation activation, const Matrix& x, const Matrix& dy,
                                const Matrix& dx) = 0;

  // y = residual + dropout(x + bias). `bias` and `residual` are optional, and without them this is
  // its own backward pass. `y` may be `x`.
  virtual void DropAndAdd(const Matrix& x, const Matrix& bias, const Dropout& dropout,
                          const Matrix& residual, const Matrix& y) = 0;

  // Multiplies `x`, in place, by `factor` and by each row's element of the optional F32 vector.
  virtual void Scale(const Matrix& x, float factor, const Matrix& row_factors) = 0;

  // Turns elements i and i + head_size / 2 of each head of `x`, in place, by an angle that depends
  // on the row's position. `table` is F32 [positions, head_size]: the cosines, then the sines.
  // Turning back is the backward pass.
  virtual void Rotate(const Matrix& x, const Matrix& positions, const Matrix& table, bool back) = 0;

  virtual void Attend(const Attention& attention, const Matrix& out) = 0;
  // Overwrites `dq`, `dk` and `dv`.
  virtual void AttendBackward(const Attention& attention, const Matrix& out, const Matrix& dout,
                              const Matrix& dq, const Matrix& dk, const Matrix& dv) = 0;

  virtual void Embed(const Lookup& lookup, bool accumulate, const Matrix& out) = 0;
  // `lookup.table` is the gradient. Rows with one id are summed in FP32, in their order.
  virtual void EmbedBackward(const Lookup& lookup, const Matrix& dout) = 0;

  // `statistics` is F32 [rows, kSoftmaxStatistics], dense. For each row: the largest logit (-inf if
  // there is none), the sum of exp(logit - that), and the label's logit, or 0 if it is not here.
  virtual void SummarizeLogits(const LogitShard& shard, const Matrix& statistics) = 0;
  // `statistics` has those of all shards, one after the other. Adds the labelled rows' summed loss
  // and their count to the two elements of the F64 `totals`, unless that is absent. With
  // `gradient`, replaces the logits by the gradient of that sum, which is 0 in the padding.
  virtual void CrossEntropy(const LogitShard& shard, const Matrix& statistics, const Matrix& totals,
                            bool gradient) = 0;

  // Adds the sum of weight · x² over a vector to the F64 scalar `sum`. Where the weight is 0, x is
  // not read.
  virtual void AddSquares(const Matrix& x, const Segments& weights, const Matrix& sum) = 0;

  // `squares` and `divisor` are F64 scalars; the true gradients are the stored ones over
  // d = max(divisor, 1). Sets
  //   grad_norm = sqrt(squares) / d, and skipped = whether that is not finite as an F32;
  //   grad_scale = min(1, max_grad_norm / (grad_norm + 1e-6)) / d;
  //   step += 1 - skipped;  correction = 1 - beta^step, formed in double, or 1.
  virtual void PrepareAdam(const AdamOptions& options, const Matrix& squares, const Matrix& divisor,
                           AdamScalars* scalars) = 0;

  // Changes nothing if the step is skipped. All back ends agree in every bit, as each operation
  // here is rounded by itself:
  //   lerp(b, x, y) = fma(b, y, fma(-b, x, x))
  //   g = grad · grad_scale                    + decay · p, unless decoupled
  //   m = lerp(beta1, g, m);  v = lerp(beta2, g · g, v)
  //   u = (m / correction1) / (sqrt(v / correction2) + epsilon)    + decay · p, if decoupled
  //   p = p - lr · u
  virtual void Adam(const AdamOptions& options, float lr, const AdamScalars* scalars,
                    const AdamShard& shard) = 0;
};

}  // namespace shardkeep::train
