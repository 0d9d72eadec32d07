// The CPU's operations that involve the vocabulary: the embedding and the loss.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "train/cpu/cpu_ops.h"
#include "train/cpu/denormals.h"

namespace shardkeep::train {
namespace {

constexpr float kNoLogit = -std::numeric_limits<float>::infinity();

// Returns the index of ids[i] among the `count` ids from `first_id` on, or -1 if it is not one of
// them.
int64_t LocalIndex(const Matrix& ids, int64_t i, int64_t first_id, int64_t count) {
  const int64_t index = RowOf<int32_t>(ids)[i] - first_id;
  return index >= 0 && index < count ? index : -1;
}

struct RowSoftmax {
  float largest = kNoLogit;
  double sum = 0;
  double label_logit = 0;
};

RowSoftmax MergeShards(const Matrix& statistics, int64_t rows, int64_t row) {
  const float* all = RowOf<float>(statistics);
  const int64_t step = rows * kSoftmaxStatistics;
  RowSoftmax merged;
  for (int64_t at = row * kSoftmaxStatistics; at < statistics.size(); at += step) {
    merged.largest = std::max(merged.largest, all[at]);
  }
  for (int64_t at = row * kSoftmaxStatistics; at < statistics.size(); at += step) {
    merged.sum += all[at + 1] * std::exp(double{all[at]} - merged.largest);
    merged.label_logit += all[at + 2];
  }
  return merged;
}

}  // namespace

void CpuOps::Embed(const Lookup& lookup, bool accumulate, const Matrix& out) {
  if (out.size() == 0) return;
  const Range columns = {0, out.columns};
  pool_.ForEach(out.rows, out.columns, [&](int64_t row, Scratch& scratch) {
    const int64_t index = LocalIndex(lookup.ids, row, lookup.first_id, lookup.table.rows);
    if (index < 0 && accumulate) return;
    const float* values = index < 0 ? scratch.TakeZeros(out.columns)
                                    : Read(kernels_, lookup.table, {index, columns}, scratch);
    if (accumulate) {
      float* sum = Read(kernels_, out, {row, columns}, scratch);
      kernels_.add(sum, values, out.columns, sum);
      values = sum;
    }
    WriteBack(kernels_, values, out, {row, columns});
  });
}

void CpuOps::EmbedBackward(const Lookup& lookup, const Matrix& dout) {
  if (dout.size() == 0) return;
  // A row of the table, and a row of `dout` that looked it up.
  using Use = std::pair<int64_t, int64_t>;
  Use* uses = Shared().Take<Use>(dout.rows);
  int64_t count = 0;
  for (int64_t row = 0; row < dout.rows; ++row) {
    const int64_t index = LocalIndex(lookup.ids, row, lookup.first_id, lookup.table.rows);
    if (index >= 0) uses[count++] = {index, row};
  }
  std::sort(uses, uses + count);

  const Range columns = {0, dout.columns};
  pool_.ForEach(count, dout.columns, [&](int64_t first, Scratch& scratch) {
    const int64_t index = uses[first].first;
    // The task of an id's first use sums all its uses.
    if (first > 0 && uses[first - 1].first == index) return;
    float* sum = scratch.TakeZeros(dout.columns);
    float* values = scratch.Take(dout.columns);
    for (int64_t i = first; i < count && uses[i].first == index; ++i) {
      ReadAll(kernels_, dout.Rows(uses[i].second, 1), values, 0);
      kernels_.add(sum, values, dout.columns, sum);
    }
    kernels_.add(Read(kernels_, lookup.table, {index, columns}, scratch), sum, dout.columns, sum);
    WriteBack(kernels_, sum, lookup.table, {index, columns});
  });
}

void CpuOps::SummarizeLogits(const LogitShard& shard, const Matrix& statistics) {
  const int64_t count = shard.real_columns;
  pool_.ForEach(shard.logits.rows, count, [&](int64_t row, Scratch& scratch) {
    const FlushDenormals flush;
    const float* logits = Read(kernels_, shard.logits, {row, {0, count}}, scratch);
    const int64_t label = LocalIndex(shard.labels, row, shard.first_id, count);
    const float largest = kernels_.largest(logits, count);
    float* out = RowOf<float>(statistics) + row * kSoftmaxStatistics;
    out[0] = largest;
    out[1] = kernels_.sum_exp(logits, largest == kNoLogit ? 0 : largest, count);
    out[2] = label < 0 ? 0 : logits[label];
  });
}

void CpuOps::CrossEntropy(const LogitShard& shard, const Matrix& statistics, const Matrix& totals,
                          bool gradient) {
  const Matrix& logits = shard.logits;
  const auto has_label = [&](int64_t row) { return RowOf<int32_t>(shard.labels)[row] != kNoLabel; };
  for (int64_t row = 0; totals && row < logits.rows; ++row) {
    if (!has_label(row)) continue;
    const RowSoftmax softmax = MergeShards(statistics, logits.rows, row);
    RowOf<double>(totals)[0] += std::log(softmax.sum) + (softmax.largest - softmax.label_logit);
    RowOf<double>(totals)[1] += 1;
  }
  if (!gradient || logits.size() == 0) return;

  pool_.ForEach(logits.rows, logits.columns, [&](int64_t row, Scratch& scratch) {
    const FlushDenormals flush;
    const RowPiece piece = {row, {0, logits.columns}};
    float* values = Read(kernels_, logits, piece, scratch);
    const int64_t count = has_label(row) ? shard.real_columns : 0;
    const RowSoftmax softmax = MergeShards(statistics, logits.rows, row);
    kernels_.scaled_exp(values, softmax.largest, static_cast<float>(1 / softmax.sum), count,
                        values);
    std::fill(values + count, values + logits.columns, 0.0F);
    const int64_t label = LocalIndex(shard.labels, row, shard.first_id, count);
    if (label >= 0) values[label] -= 1;
    WriteBack(kernels_, values, logits, piece);
  });
}

}  // namespace shardkeep::train
