// Attention on the CPU, computed one tile of scores at a time. The scores are stored transposed, as
// k · qᵀ, so that keys and values are used as they lie in memory, and only a tile's queries have to
// be transposed.
#include <algorithm>
#include <cmath>
#include <limits>

#include "train/cpu/cpu_ops.h"
#include "train/cpu/denormals.h"

namespace shardkeep::train {
namespace {

constexpr int64_t kTileQueries = 32;
// The keys in a tile are a multiple of kStripRows, and of the 8 columns in a Philox block.
constexpr int64_t kTileKeys = 96;
constexpr float kHidden = -std::numeric_limits<float>::infinity();

// A view of rows of floats that lie `stride` elements apart.
struct Block {
  float* data = nullptr;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
  Block From(int64_t row) const { return {(*this)[row], stride}; }
};

Range RowsOf(const Matrix& offsets, int64_t sequence) {
  return {RowOf<int32_t>(offsets)[sequence], RowOf<int32_t>(offsets)[sequence + 1]};
}

// Computes attention for one key/value head of one sequence, and the queries that attend to it.
// Keys and queries are counted from the start of the sequence.
class HeadTask {
 public:
  HeadTask(const Kernels& kernels, const Attention& attention, int64_t sequence, int64_t kv_head,
           Scratch& scratch)
      : kernels_(kernels),
        attention_(attention),
        scratch_(scratch),
        kv_head_(kv_head),
        query_rows_(RowsOf(attention.offsets, sequence)),
        key_rows_(RowsOf(attention.offsets_of_keys(), sequence)),
        size_(attention.head_size),
        keys_(LoadVisible(attention.k)),
        values_(LoadVisible(attention.v)),
        queries_t_(Take(size_, kTileQueries)),
        result_t_(Take(size_, kTileQueries)),
        result_(Take(kTileQueries, size_)),
        scores_(Take(kTileKeys, kTileQueries)),
        factors_(attention.dropout.rate > 0 ? Take(kTileKeys, kTileQueries) : Block{}),
        bias_line_(attention.bias ? scratch.Take(line_size()) : nullptr) {}

  void Forward(int64_t head, const Matrix& out) {
    LoadBias(head);
    for (int64_t i = 0; i < CeilDiv(query_rows_.size(), kTileQueries); ++i) {
      const Range queries = NthRun(i, kTileQueries, query_rows_.size());
      BeginQueries(head, queries);
      float largest[kTileQueries];
      float sums[kTileQueries] = {};
      std::fill_n(largest, kTileQueries, kHidden);
      for (Range keys; !(keys = NextKeys(keys, queries)).empty();) {
        kernels_.softmax_step(Score(head, keys, queries), largest, sums, result_t_.data, size_);
        if (factors_.data != nullptr) {
          kernels_.multiply_elements(scores_.data, factors_.data, keys.size() * kTileQueries,
                                     scores_.data);
        }
        AddToResult(values_, keys, scores_);
      }
      TransposeResult(queries);
      for (int64_t query = 0; query < queries.size(); ++query) {
        const bool blind = sums[query] == 0;
        kernels_.scale(result_[query], blind ? 0 : 1 / sums[query], size_, result_[query]);
        LogSum(head, queries.begin + query) = blind ? 0 : largest[query] + std::log(sums[query]);
      }
      WriteAll(kernels_, result_.data, result_.stride, Part(out, head, queries));
    }
  }

  // Runs the backward pass for all query heads that share this key/value head, since their
  // gradients of the keys and values are summed. Adds the bias's gradient to `bias_grad`, which is
  // shaped like the bias, unless it is null.
  void Backward(const Matrix& out, const Matrix& dout, const Matrix& dq, const Matrix& dk,
                const Matrix& dv, float* bias_grad) {
    const int64_t padded = RoundUp(size_, kernels_.panel_columns);
    const Block key_grads = TakeZeros(key_rows_.size(), size_);
    const Block value_grads = TakeZeros(key_rows_.size(), size_);
    const Block scaled_queries = TakeZeros(kTileQueries, padded);
    const Block out_grads = TakeZeros(kTileQueries, padded);
    const Block out_grads_t = Take(size_, kTileQueries);
    const Block score_grads = Take(kTileKeys, kTileQueries);

    const int64_t group = attention_.q.columns / attention_.k.columns;
    for (int64_t head = kv_head_ * group; head < (kv_head_ + 1) * group; ++head) {
      LoadBias(head);
      float* line_grad = bias_grad != nullptr ? scratch_.TakeZeros(line_size()) : nullptr;
      for (int64_t i = 0; i < CeilDiv(query_rows_.size(), kTileQueries); ++i) {
        const Range queries = NthRun(i, kTileQueries, query_rows_.size());
        const int64_t count = queries.size();
        BeginQueries(head, queries);
        kernels_.transpose({queries_t_.data, DType::kF32, size_, count, kTileQueries},
                           scaled_queries.data, padded);
        LoadTransposed(Part(dout, head, queries), out_grads_t);
        ReadAll(kernels_, Part(dout, head, queries), out_grads.data, padded);
        ReadAll(kernels_, Part(out, head, queries), result_.data, size_);
        float log_sums[kTileQueries] = {};
        float dots[kTileQueries] = {};
        for (int64_t query = 0; query < count; ++query) {
          log_sums[query] = LogSum(head, queries.begin + query);
          dots[query] = kernels_.dot(result_[query], out_grads[query], size_);
        }

        for (Range keys; !(keys = NextKeys(keys, queries)).empty();) {
          const ScoreTile tile = Score(head, keys, queries);
          Multiply(keys.size(), kTileQueries, size_, values_.From(keys.begin), out_grads_t,
                   score_grads, false);
          kernels_.softmax_backward(tile, log_sums, dots, factors_.data, score_grads.data);
          if (line_grad != nullptr) {
            ForDiagonals(keys, queries, [&](int64_t in_tile, int64_t in_line, int64_t size) {
              kernels_.add(line_grad + in_line, score_grads.data + in_tile, size,
                           line_grad + in_line);
            });
          }
          Multiply(keys.size(), size_, count, scores_, out_grads, value_grads.From(keys.begin),
                   true);
          Multiply(keys.size(), size_, count, score_grads, scaled_queries,
                   key_grads.From(keys.begin), true);
          AddToResult(keys_, keys, score_grads);
        }
        TransposeResult(queries);
        kernels_.scale(result_.data, attention_.scale, count * size_, result_.data);
        WriteAll(kernels_, result_.data, size_, Part(dq, head, queries));
      }
      for (int64_t i = 0; line_grad != nullptr && i < line_size(); ++i) {
        bias_grad[BiasIndex(head, i)] += line_grad[i];
      }
    }
    WriteAll(kernels_, key_grads.data, size_, KeyPart(dk));
    WriteAll(kernels_, value_grads.data, size_, KeyPart(dv));
  }

 private:
  Block Take(int64_t rows, int64_t columns) { return {scratch_.Take(rows * columns), columns}; }
  Block TakeZeros(int64_t rows, int64_t columns) {
    return {scratch_.TakeZeros(rows * columns), columns};
  }

  Matrix Part(const Matrix& x, int64_t head, Range rows) const {
    return BlockOf(x, {query_rows_.begin + rows.begin, query_rows_.begin + rows.end},
                   {head * size_, (head + 1) * size_});
  }
  Matrix KeyPart(const Matrix& x) const {
    return BlockOf(x, key_rows_, {kv_head_ * size_, (kv_head_ + 1) * size_});
  }

  int64_t PositionOf(int64_t query) const {
    return attention_.positions ? RowOf<int32_t>(attention_.positions)[query_rows_.begin + query]
                                : query;
  }

  // Returns the size of `bias_line_`, which holds one head's bias indexed by position - key. So the
  // terms of one key and consecutive queries lie side by side.
  int64_t line_size() const {
    return query_rows_.empty() ? 0 : key_rows_.size() + PositionOf(query_rows_.size() - 1);
  }

  int64_t BiasIndex(int64_t head, int64_t in_line) const {
    const int64_t reach = attention_.bias.columns / 2;
    return head * attention_.bias.columns + reach +
           std::clamp(key_rows_.size() - 1 - in_line, -reach, reach);
  }

  void LoadBias(int64_t head) const {
    for (int64_t i = 0; attention_.bias && i < line_size(); ++i) {
      bias_line_[i] = RowOf<float>(attention_.bias)[BiasIndex(head, i)];
    }
  }

  // Covers the tile of `keys` and `queries` with segments that are contiguous both in the tile and
  // in `bias_line_`, and calls body(index in the tile, index in the line, size) for each segment.
  template <typename Body>
  void ForDiagonals(Range keys, Range queries, const Body& body) const {
    for (int64_t first = queries.begin, end = first; first < queries.end; first = end) {
      while (end < queries.end && PositionOf(end) - end == PositionOf(first) - first) ++end;
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        body((key - keys.begin) * kTileQueries + first - queries.begin,
             key_rows_.size() - 1 - key + PositionOf(first), end - first);
      }
    }
  }

  float& LogSum(int64_t head, int64_t query) const {
    const int64_t heads = attention_.q.columns / size_;
    return RowOf<float>(attention_.log_sums)[(query_rows_.begin + query) * heads + head];
  }

  bool IsMasked(int64_t key) const {
    return attention_.key_mask && RowOf<int32_t>(attention_.key_mask)[key_rows_.begin + key] == 0;
  }

  // Returns a copy of this head's rows of `x`, with zeros in the rows of masked keys. A masked row
  // may hold anything, and 0 · NaN is not 0.
  Block LoadVisible(const Matrix& x) {
    const Block rows = Take(key_rows_.size(), size_);
    ReadAll(kernels_, KeyPart(x), rows.data, size_);
    for (int64_t key = 0; key < key_rows_.size(); ++key) {
      if (IsMasked(key)) std::fill_n(rows[key], size_, 0.0F);
    }
    return rows;
  }

  void LoadTransposed(const Matrix& rows, Block to) const {
    if (rows.rows < kTileQueries) std::fill_n(to.data, size_ * kTileQueries, 0.0F);
    kernels_.transpose(rows, to.data, kTileQueries);
  }

  void BeginQueries(int64_t head, Range queries) {
    LoadTransposed(Part(attention_.q, head, queries), queries_t_);
    kernels_.scale(queries_t_.data, attention_.scale, size_ * kTileQueries, queries_t_.data);
    std::fill_n(result_t_.data, size_ * kTileQueries, 0.0F);
    if (factors_.data == nullptr) return;
    const int64_t row = query_rows_.begin + queries.begin;
    std::copy_n(RowOf<uint32_t>(attention_.dropout.samples) + row, queries.size(), samples_);
    std::copy_n(RowOf<uint32_t>(attention_.dropout.positions) + row, queries.size(), positions_);
  }

  Range NextKeys(Range before, Range queries) const {
    const int64_t end = std::min(before.end + kTileKeys, key_rows_.size());
    return {before.end, attention_.causal ? std::min(end, PositionOf(queries.end - 1) + 1) : end};
  }

  // Computes out = a · b, or out += a · b if `accumulate` is set.
  void Multiply(int64_t rows, int64_t columns, int64_t depth, Block a, Block b, Block out,
                bool accumulate) const {
    kernels_.multiply({rows, columns, depth, a.data, a.stride, 1, b.data, b.stride,
                       kernels_.panel_columns, accumulate ? out.data : nullptr, out.stride,
                       out.data, out.stride});
  }

  // Computes the masked scores of one tile into `scores_`, and the dropout factors into `factors_`
  // if there is dropout.
  ScoreTile Score(int64_t head, Range keys, Range queries) const {
    Multiply(keys.size(), kTileQueries, size_, keys_.From(keys.begin), queries_t_, scores_, false);
    if (attention_.bias) {
      ForDiagonals(keys, queries, [&](int64_t in_tile, int64_t in_line, int64_t size) {
        kernels_.add(scores_.data + in_tile, bias_line_ + in_line, size, scores_.data + in_tile);
      });
    }
    // The number of queries whose position is before the key's. The last query's never is.
    int64_t earlier = 0;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      while (attention_.causal && PositionOf(queries.begin + earlier) < key) ++earlier;
      std::fill_n(scores_[key - keys.begin], IsMasked(key) ? kTileQueries : earlier, kHidden);
    }
    const ScoreTile tile = {scores_.data, keys.size(), kTileQueries};
    if (factors_.data != nullptr) {
      const Dropout& dropout = attention_.dropout;
      const MaskRow row = {dropout.key, dropout.site,
                           static_cast<uint16_t>(attention_.first_head + head)};
      kernels_.draw_mask(tile, {row, samples_, positions_, keys.begin}, Keep::AtRate(dropout.rate),
                         factors_.data);
    }
    return tile;
  }

  // Computes result_t_ += x[keys]ᵀ · weights.
  void AddToResult(Block x, Range keys, Block weights) const {
    kernels_.multiply({size_, kTileQueries, keys.size(), x[keys.begin], 1, x.stride, weights.data,
                       weights.stride, kernels_.panel_columns, result_t_.data, kTileQueries,
                       result_t_.data, kTileQueries});
  }

  void TransposeResult(Range queries) const {
    kernels_.transpose({result_t_.data, DType::kF32, size_, queries.size(), kTileQueries},
                       result_.data, size_);
  }

  const Kernels& kernels_;
  const Attention& attention_;
  Scratch& scratch_;
  const int64_t kv_head_;
  const Range query_rows_;
  const Range key_rows_;
  const int64_t size_;
  const Block keys_;
  const Block values_;
  const Block queries_t_;  // The tile's queries, scaled and transposed.
  const Block result_t_;   // The output or the queries' gradient, transposed.
  const Block result_;
  const Block scores_;
  const Block factors_;
  float* const bias_line_;
  uint32_t samples_[kTileQueries] = {};
  uint32_t positions_[kTileQueries] = {};
};

int64_t HeadCost(const Attention& attention) {
  return attention.max_length * (attention.most_keys() + attention.head_size);
}

}  // namespace

void CpuOps::Attend(const Attention& attention, const Matrix& out) {
  if (out.size() == 0) return;
  const int64_t heads = attention.q.columns / attention.head_size;
  const int64_t group = attention.q.columns / attention.k.columns;
  const int64_t tasks = (attention.offsets.size() - 1) * heads;
  pool_.ForEach(tasks, HeadCost(attention), [&](int64_t i, Scratch& scratch) {
    const FlushDenormals flush;
    HeadTask(kernels_, attention, i / heads, i % heads / group, scratch).Forward(i % heads, out);
  });
}

void CpuOps::AttendBackward(const Attention& attention, const Matrix& out, const Matrix& dout,
                            const Matrix& dq, const Matrix& dk, const Matrix& dv) {
  if (out.size() == 0 && dk.size() == 0) return;
  const int64_t kv_heads = attention.k.columns / attention.head_size;
  const int64_t sequences = attention.offsets.size() - 1;
  const int64_t bias_size = attention.bias_grad.size();
  float* by_sequence = bias_size > 0 ? Shared().TakeZeros(sequences * bias_size) : nullptr;
  pool_.ForEach(sequences * kv_heads, 2 * HeadCost(attention), [&](int64_t i, Scratch& scratch) {
    const FlushDenormals flush;
    HeadTask(kernels_, attention, i / kv_heads, i % kv_heads, scratch)
        .Backward(out, dout, dq, dk, dv,
                  bias_size > 0 ? by_sequence + i / kv_heads * bias_size : nullptr);
  });
  float* sum = RowOf<float>(attention.bias_grad);
  for (int64_t i = 0; bias_size > 0 && i < sequences; ++i) {
    kernels_.add(sum, by_sequence + i * bias_size, bias_size, sum);
  }
}

}  // namespace shardkeep::train
