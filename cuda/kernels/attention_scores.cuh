// The scores between a warp's rows and a tile, with their scale, bias, masks and dropout.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/kernels/attention_tiles.cuh"

namespace shardkeep::cuda {

inline constexpr float kLog2OfE = 1.44269504F;

// Returns whether ScoresOf leaves the scale to its caller. An FMA does not round the scaled score,
// while the log of the sum is rounded, so a probability of the backward pass gets a relative error
// of up to 2^-24 times the score. For scores up to 2^15 that is less than a rounding to BF16, but
// the FP32 kernels avoid it.
template <typename Math>
__device__ __forceinline__ bool FoldsScale(const AttentionJob& job) {
  return Math::kUsesTensorCores && job.folds_scale;
}

// Returns the positive factor that turns a result of ScoresOf into an exponent of 2.
template <typename Math>
__device__ __forceinline__ float PendingFactor(const AttentionJob& job) {
  return FoldsScale<Math>(job) ? job.scale * kLog2OfE : 1;
}

// Calls body(row, i, of_query(query), of_key(key)) for each of this lane's scores with `tile`.
// It calls the other two once for each row or column.
template <typename Math, Side kOwn, typename OfQuery, typename OfKey, typename Body>
__device__ __forceinline__ void ForEachScore(const AttentionBlock<Math, kOwn>& block,
                                             const Tile<Math, false>& tile, OfQuery of_query,
                                             OfKey of_key, Body body) {
  using Scores = typename Math::Scores;
  int of_rows[Scores::kLaneRows];
#pragma unroll
  for (int row = 0; row < Scores::kLaneRows; ++row) {
    const int own = tile.first_own + Scores::RowOf(row);
    of_rows[row] = kOwn == Side::kQueries ? of_query(own) : of_key(own);
  }
#pragma unroll
  for (int i = 0; i < Scores::kLaneColumns; ++i) {
    const int other = tile.first + Scores::ColumnOf(i);
    const int of_column = kOwn == Side::kQueries ? of_key(other) : of_query(other);
#pragma unroll
    for (int row = 0; row < Scores::kLaneRows; ++row) {
      const SidePair pair = block.PairOf(of_rows[row], of_column);
      body(row, i, pair.query, pair.key);
    }
  }
}

template <typename Math, Side kOwn>
__device__ __forceinline__ void AddBias(const AttentionBlock<Math, kOwn>& block,
                                        const Tile<Math, false>& tile,
                                        typename Math::Scores& scores) {
  const AttentionJob& job = block.job();
  const int first = tile.query_head * (2 * job.reach + 1);
  const int last = first + 2 * job.reach;
  ForEachScore(
      block, tile, [&](int query) { return first + job.reach - block.PositionOf(query); },
      [](int key) { return key; },
      [&](int row, int i, int origin, int key) {
        const int at = Least(origin + key, last);
        scores(row, i) += kLog2OfE * job.bias[at < first ? first : at];
      });
}

// Sets a score to -inf where the query does not see the key. The scores of own rows beyond the
// sequence may stay, since nothing is stored for those rows.
template <typename Math, Side kOwn>
__device__ __forceinline__ void HideUnseen(const AttentionBlock<Math, kOwn>& block,
                                           const Tile<Math, false>& tile,
                                           typename Math::Scores& scores) {
  const AttentionJob& job = block.job();
  const SidePair length = block.length();
  if (job.key_mask != nullptr) {
    ForEachScore(
        block, tile, [](int) { return 0; },
        [&](int key) { return job.key_mask[block.start().key + Least(key, length.key - 1)]; },
        [&](int row, int i, int, int is_seen) {
          if (is_seen == 0) scores(row, i) = -INFINITY;
        });
  }
  const SidePair first = block.PairOf(tile.first_own, tile.first);
  const int last_key = first.key + block.PairOf(Math::kWarpRows, Math::kOthers).key - 1;
  if (tile.first + Math::kOthers <= length.Of(block.kOther) &&
      (!job.causal || last_key <= block.PositionOf(first.query))) {
    return;
  }
  ForEachScore(
      block, tile,
      [&](int query) {
        const int last = Least(job.causal ? block.PositionOf(query) : INT32_MAX, length.key - 1);
        return query < length.query ? last : -1;
      },
      [](int key) { return key; },
      [&](int row, int i, int last_seen, int key) {
        if (key > last_seen) scores(row, i) = -INFINITY;
      });
}

// Returns the scores, which still lack PendingFactor. A score is -inf where the query does not see
// the key.
template <typename Math, Side kOwn, bool kIsPlain>
__device__ __forceinline__ typename Math::Scores ScoresOf(const AttentionBlock<Math, kOwn>& block,
                                                          const Tile<Math, kIsPlain>& tile,
                                                          const typename Math::Own& own) {
  typename Math::Scores scores = block.Dots(own, tile.a);
  if constexpr (!kIsPlain) {
    const AttentionJob& job = block.job();
    if (!FoldsScale<Math>(job)) {
      const float factor = job.scale * kLog2OfE;
      scores.ForEach([&](int row, int i) { scores(row, i) = __fmul_rn(scores(row, i), factor); });
      if (job.bias != nullptr) AddBias(block, tile, scores);
    }
    HideUnseen(block, tile, scores);
  }
  return scores;
}

// Calls body(row, i, factor) for each of this lane's scores, with the factor that dropout gives it.
// Without dropout that is the constant 1, which the compiler folds away.
template <typename Math, Side kOwn, bool kIsPlain, typename Body>
__device__ __forceinline__ void ForEachWithDropout(const AttentionBlock<Math, kOwn>& block,
                                                   const Tile<Math, kIsPlain>& tile, Body body) {
  using Scores = typename Math::Scores;
  if (kIsPlain || !block.job().drop.drops()) {
    Scores::ForEach([&](int row, int i) { body(row, i, 1.0F); });
  } else {
    constexpr int kWord = AttentionBlock<Math, kOwn>::kKeysPerWord;
    const int queries = block.PairOf(block.rows(), Math::kOthers).query;
    // This lane's first score is at `corner`, and each other one is a constant `step` from it. No
    // step carries the corner's bit over the end of a word.
    const int warp_row = static_cast<unsigned>(tile.first_own) % block.rows();
    const SidePair corner = block.PairOf(warp_row + Scores::RowOf(0), Scores::ColumnOf(0));
    const unsigned key = corner.key;
    const auto* const words = tile.kept + key / kWord * queries + corner.query;
    Scores::ForEach([&](int row, int i) {
      const SidePair step = block.PairOf(8 * row, Scores::StepOf(i));
      const uint32_t bits = words[step.key / kWord * queries + step.query] >> key % kWord;
      body(row, i, block.job().drop.Factor(bits, step.key % kWord));
    });
  }
}

// Adds `grads`, the gradients of the scores, to the job's `bias_terms`. Within the bias's reach, a
// query meets each distance once. The terms beyond it are summed by one lane of the query's quad.
template <typename Math>
__device__ __forceinline__ void AddBiasTerms(const AttentionBlock<Math, Side::kQueries>& block,
                                             const Tile<Math, false>& tile,
                                             const typename Math::Scores& grads) {
  const AttentionJob& job = block.job();
  if (job.bias_terms == nullptr || !block.is_first_slice()) return;
#pragma unroll
  for (int row = 0; row < Math::Scores::kLaneRows; ++row) {
    const int query = tile.first_own + grads.RowOf(row);
    const bool is_query = query < block.length().query;
    const int64_t token = block.start().query + (is_query ? query : 0);
    float* const middle =
        job.bias_terms + ((token * job.heads + block.head()) * (2 * job.reach + 1) + job.reach);
    const int first = tile.first + grads.ColumnOf(0) - block.PositionOf(query);
    float before = 0;
    float after = 0;
#pragma unroll
    for (int i = 0; i < Math::Scores::kLaneColumns; ++i) {
      const int step = grads.StepOf(i);
      const bool is_before = first + step <= -job.reach;
      const bool is_after = first + step >= job.reach;
      if (is_before) before += grads(row, i);
      if (is_after) after += grads(row, i);
      if (is_query && !is_before && !is_after) middle[int64_t{first} + step] = grads(row, i);
    }
    before = ReduceLanes<kQuad>(before, Plus());
    after = ReduceLanes<kQuad>(after, Plus());
    if (!is_query || Lane() % kQuad != 0) continue;
    middle[-job.reach] += before;
    middle[job.reach] += after;
  }
}

}  // namespace shardkeep::cuda
