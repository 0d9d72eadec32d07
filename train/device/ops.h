// The arithmetic of a training step, as every back end provides it.
//
// A call queues work on the device's compute stream and may return before that has run. Operands
// are in device memory, may have any stride unless they are vectors, and may be empty. Unless a
// comment says otherwise they share one dtype, F32 or BF16, and outputs overlap no input.
// Arithmetic is FP32, and each output is rounded once. A backward pass adds to a parameter's
// gradient, which may be F32 beside BF16 operands. The names `dx` and `dy` stand for the gradients
// of `x` and `y`.
//
// Equal inputs give equal bits, since sums have a fixed order. Except in MatMul, that order does
// not depend on the number of threads either, so ranks that repeat a computation stay equal.
#pragma once

#include <cstdint>

#include "train/device/matrix.h"

namespace shardkeep::train {

// The operands of MatMul, which computes out = a · b + bias, or out += a · b if `accumulate` is
// set. `out` may be F32 beside BF16 operands.
struct Product {
  Matrix a;
  Matrix b;
  bool transpose_a = false;
  bool transpose_b = false;
  // An optional vector that is added to each row. It cannot be used with `accumulate`.
  Matrix bias;
  bool accumulate = false;
};

enum class NormKind : uint8_t { kLayer, kRms };

// The operands of a LayerNorm or an RMSNorm over each row of `x`.
struct Normalization {
  NormKind kind = NormKind::kLayer;
  float epsilon = 0;
  Matrix x;
  Matrix weight;
  Matrix bias;  // The bias, which is optional.
  // Each row's mean (0 for kRms) and 1 / deviation, as dense F32 [rows, 2]. The forward pass writes
  // them for the backward pass.
  Matrix statistics;
};

enum class Nonlinearity : uint8_t { kGelu, kGeluTanh, kRelu, kSilu };

// An activation function f. If it is `gated`, its input is [gate | up], which is twice as wide as
// the output f(gate) · up.
struct Activation {
  Nonlinearity function = Nonlinearity::kGelu;
  bool gated = false;
};

// The settings of one dropout. It keeps the elements that IsKept in philox.h keeps, and multiplies
// them by 1 / (1 - rate). If the rate is 0, no other field is read.
struct Dropout {
  float rate = 0;  // The probability of dropping an element, which is less than 1.
  uint64_t key = 0;
  uint16_t site = 0;
  // An I32 vector with, for each row, the low bits of its sample's number in the run.
  Matrix samples;
  Matrix positions;          // An I32 vector with, for each row, its position in its sample.
  int64_t first_column = 0;  // The column of the mask at which the operands of DropAndAdd begin.
};

// The operands of attention, which computes softmax(scale · q kᵀ) v within each sequence, in memory
// that is linear in the sequence's length. Query head h uses key/value head h / (heads / kv_heads).
// A query that may see no key gives zeros. To use tensor cores, a back end may round the
// probabilities of BF16 operands, and their gradients, to BF16.
struct Attention {
  Matrix q;  // The queries, as [tokens, heads · head_size].
  Matrix k;  // The keys, as [keys, kv_heads · head_size].
  Matrix v;  // The values, shaped like `k`.
  int64_t head_size = 0;
  float scale = 1;
  bool causal = true;  // If true, a query sees only the keys up to its position.
  // An I32 vector with the first row of each sequence in `q`, and then the number of rows.
  Matrix offsets;
  int64_t max_length = 0;  // A length that no sequence exceeds.
  // These replace `offsets` and `max_length` for the rows of `k` and `v`. They are needed only if
  // the keys are not the queries' own tokens.
  Matrix key_offsets;
  int64_t max_key_length = 0;
  // An optional I32 vector with each query's position among the keys of its sequence. Positions
  // must not decrease within a sequence. By default, a query's position is its index among the
  // sequence's queries.
  Matrix positions;
  // An optional relative-position bias, as dense F32 [heads, 2 · reach + 1] with a reach of at
  // least 1. The value in column reach + clamp(key's index - query's position, -reach, reach) is
  // added to each scaled score.
  Matrix bias;
  Matrix bias_grad;  // The gradient of `bias`, with the same shape. The backward pass adds to it.
  Matrix key_mask;   // An optional I32 vector. No query sees a key for which it is 0.
  // The dropout of the attention probabilities. In its mask, the column is the key's index in its
  // sequence, and query head h has the number `first_head` + h.
  Dropout dropout;
  int64_t first_head = 0;
  // The log of each softmax's denominator, as dense F32 [tokens, heads]. The forward pass writes it
  // for the backward pass.
  Matrix log_sums;

  const Matrix& offsets_of_keys() const { return key_offsets ? key_offsets : offsets; }
  int64_t most_keys() const { return key_offsets ? max_key_length : max_length; }
};

// The operands of an embedding lookup. `table` holds the embedding's rows for the ids [first_id,
// first_id + table.rows).
struct Lookup {
  Matrix ids;  // An I32 vector of token ids. An id outside the table's rows looks up zeros.
  int64_t first_id = 0;
  Matrix table;
};

inline constexpr int32_t kNoLabel = -100;

// The columns of the logits that one tensor-parallel rank has, which begin at the token id
// `first_id`.
struct LogitShard {
  Matrix logits;
  int64_t first_id = 0;
  // The number of columns that are not padding, which may be 0. The padding may hold anything.
  int64_t real_columns = 0;
  Matrix labels;  // An I32 vector with each row's label. kNoLabel leaves a row out of the loss.
};

inline constexpr int64_t kSoftmaxStatistics = 3;

// Gives each element of a vector a value, such as its weight decay. values[i] applies to the
// elements from ends[i - 1], or 0, up to ends[i].
struct Segments {
  Matrix ends;    // An ascending I64 vector, whose last element is the size of the whole vector.
  Matrix values;  // An F32 vector with the value of each segment.
};

struct AdamOptions {
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  // If true, this is AdamW. Otherwise the decay is added to the gradient.
  bool decoupled_decay = true;
  bool bias_correction = true;
  float max_grad_norm = 0;  // The norm that gradients are clipped to, or 0 for no clipping.
};

// The scalars that decide one Adam step. They live in device memory, so that the host need not wait
// for them.
struct AdamScalars {
  int64_t step = 0;  // The number of updates so far, not counting skipped ones.
  float grad_scale = 1;
  float correction1 = 1;
  float correction2 = 1;
  float grad_norm = 0;  // The gradient's norm before clipping.
  int64_t skipped = 0;  // 1 if the norm is not finite and the step is skipped, and otherwise 0.
};

// One rank's shard of a bucket, as Adam updates it. All its vectors have the same size.
struct AdamShard {
  Matrix weights;  // The weights, in F32 or BF16.
  Matrix grads;    // The gradients, in F32 or BF16.
  Matrix exp_avg;  // Both moments are in F32.
  Matrix exp_avg_sq;
  // The F32 master weights or the I16 remainders (see bf16.h) of BF16 weights. It is optional.
  Matrix master;
  Segments weight_decay;
};

class Ops {
 public:
  virtual ~Ops() = default;

  // Sets `x`, which may have any dtype, to zero.
  virtual void Zero(const Matrix& x) = 0;

  // Copies `from` to `to`. They have the same dtype, which may be any, or one is F32 and the other
  // BF16.
  virtual void Copy(const Matrix& from, const Matrix& to) = 0;

  virtual void MatMul(const Product& product, const Matrix& out) = 0;

  // Adds the sum of the rows of `dy` to `bias_grad`.
  virtual void BiasBackward(const Matrix& dy, const Matrix& bias_grad) = 0;

  virtual void Normalize(const Normalization& norm, const Matrix& y) = 0;
  // Adds to `weight_grad` and `bias_grad`, and to `dx` too, so that `dx` can already hold the
  // gradient of a residual connection.
  virtual void NormalizeBackward(const Normalization& norm, const Matrix& dy, const Matrix& dx,
                                 const Matrix& weight_grad, const Matrix& bias_grad) = 0;

  virtual void Activate(Activation activation, const Matrix& x, const Matrix& y) = 0;
  // Writes the gradient of the activation's input `x` to `dx`, which may be `x` itself.
  virtual void ActivateBackward(Activation activation, const Matrix& x, const Matrix& dy,
                                const Matrix& dx) = 0;

  // Computes y = residual + dropout(x + bias). `bias` and `residual` are optional, and without them
  // this operation is its own backward pass. `y` may be `x` itself.
  virtual void DropAndAdd(const Matrix& x, const Matrix& bias, const Dropout& dropout,
                          const Matrix& residual, const Matrix& y) = 0;

  // Multiplies `x` in place by `factor`, and each row also by its element of `row_factors`, an
  // optional F32 vector.
  virtual void Scale(const Matrix& x, float factor, const Matrix& row_factors) = 0;

  // Applies rotary position embeddings in place. It rotates elements i and i + head_size / 2 of
  // each head of `x` by an angle that depends on the row's element of `positions`. `table` is F32
  // [positions, head_size], with the cosines and then the sines. Rotating `back` is the backward
  // pass.
  virtual void Rotate(const Matrix& x, const Matrix& positions, const Matrix& table, bool back) = 0;

  virtual void Attend(const Attention& attention, const Matrix& out) = 0;
  // Overwrites `dq`, `dk` and `dv` with the gradients of the queries, keys and values, given the
  // forward pass's `out` and its gradient `dout`.
  virtual void AttendBackward(const Attention& attention, const Matrix& out, const Matrix& dout,
                              const Matrix& dq, const Matrix& dk, const Matrix& dv) = 0;

  // Writes each id's row of the table to `out`, or adds it if `accumulate` is set.
  virtual void Embed(const Lookup& lookup, bool accumulate, const Matrix& out) = 0;
  // Adds each row of `dout` to its id's row of `lookup.table`, which here is the embedding's
  // gradient. Rows with the same id are summed in FP32, in their order.
  virtual void EmbedBackward(const Lookup& lookup, const Matrix& dout) = 0;

  // Writes this rank's part of a softmax to `statistics`, which is dense F32 [rows,
  // kSoftmaxStatistics]. Each row gets the largest logit (-inf if there is none), the sum of
  // exp(logit - largest), and the label's logit, or 0 if the label is not in this shard.
  virtual void SummarizeLogits(const LogitShard& shard, const Matrix& statistics) = 0;
  // Computes the loss from `statistics`, which holds what SummarizeLogits gave for all shards, one
  // after the other. It adds the labelled rows' summed loss and their count to the two elements of
  // the F64 `totals`, unless that is absent. If `gradient` is set, it replaces the logits by the
  // gradient of that sum, which is 0 in the padding.
  virtual void CrossEntropy(const LogitShard& shard, const Matrix& statistics, const Matrix& totals,
                            bool gradient) = 0;

  // Adds the sum of weight · x² over the vector `x` to the F64 scalar `sum`, where `weights` gives
  // each element's weight. An element whose weight is 0 is ignored.
  virtual void AddSquares(const Matrix& x, const Segments& weights, const Matrix& sum) = 0;

  // Updates `scalars` for the next Adam step. `squares` and `divisor` are F64 scalars, and the true
  // gradients are the stored ones divided by d = max(divisor, 1). It sets:
  //   grad_norm = sqrt(squares) / d, and skipped = whether that is not finite as an F32;
  //   grad_scale = min(1, max_grad_norm / (grad_norm + 1e-6)) / d;
  //   step += 1 - skipped;
  //   correction = 1 - beta^step, formed in double, or 1 without bias correction.
  virtual void PrepareAdam(const AdamOptions& options, const Matrix& squares, const Matrix& divisor,
                           AdamScalars* scalars) = 0;

  // Updates the weights p and the moments m and v of `shard`, unless `scalars` say that the step is
  // skipped. All back ends agree in every bit, since each operation below is rounded by itself:
  //   lerp(b, x, y) = fma(b, y, fma(-b, x, x))
  //   g = grad · grad_scale                    + decay · p, unless decoupled
  //   m = lerp(beta1, g, m);  v = lerp(beta2, g · g, v)
  //   u = (m / correction1) / (sqrt(v / correction2) + epsilon)    + decay · p, if decoupled
  //   p = p - lr · u
  virtual void Adam(const AdamOptions& options, float lr, const AdamScalars* scalars,
                    const AdamShard& shard) = 0;
};

}  // namespace shardkeep::train
