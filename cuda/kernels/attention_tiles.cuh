// The code that the three attention kernels share: the place where a block works, its shared
// memory, and the masks.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "cuda/kernels/attention_math.cuh"
#include "cuda/kernels/drop_mask.cuh"

namespace shardkeep::cuda {

inline constexpr int kMostAttentionWarps = 4;

// The argument of an attention kernel. Most fields are those of train::Attention.
struct AttentionJob {
  Rows q, k, v, out, dout, dq, dk, dv;
  // These have [tokens, heads] elements. The first is log2 of the sum of 2^score, and the second is
  // the dot product of `out` and `dout`.
  float* log_sums = nullptr;
  float* mean_grads = nullptr;
  const int32_t* offsets = nullptr;
  const int32_t* key_offsets = nullptr;
  // `positions`, `key_mask`, `bias` and `bias_terms` may be null.
  const int32_t* positions = nullptr;
  const int32_t* key_mask = nullptr;
  const float* bias = nullptr;
  // Each query's part of the bias's gradient, as [tokens, the bias's size]. It starts zeroed.
  float* bias_terms = nullptr;
  int reach = 0;
  DropMask drop;
  int first_head = 0;
  int heads = 0;
  int group = 0;  // The number of query heads for each key/value head.
  int head_size = 0;
  float scale = 1;
  bool causal = false;
  int tiles = 0;   // The number of blocks along the longest sequence.
  int slices = 0;  // The number of blocks along one head's elements.
};

enum class Side : uint8_t { kQueries, kKeys };

// Computes the size of a block's shared memory, which holds its own tiles and two buffers for tiles
// of the other side.
template <typename Math>
struct TileMemory {
  static constexpr int kKeptBytes = kMostAttentionWarps * kWarpRows * Math::kOthers / 8;

  static constexpr int RowBytes(int head_size) {
    return Math::Stride(head_size) * static_cast<int>(sizeof(typename Math::Element));
  }
  static constexpr int BufferBytes(int head_size) {
    return 2 * Math::kOthers * (RowBytes(head_size) + static_cast<int>(sizeof(float))) + kKeptBytes;
  }
  static constexpr int Bytes(int head_size, int own_rows) {
    return own_rows * RowBytes(head_size) + 2 * BufferBytes(head_size);
  }
};

// One thread block's view of the work. A block owns a tile of the rows of side kOwn, in one head of
// one sequence.
template <typename Math, Side kOwn>
class AttentionBlock {
 public:
  using Element = typename Math::Element;
  using Scores = Fragment<Math::kOthers>;
  using Sums = Fragment<Math::kOutputs>;
  static constexpr int kOthers = Math::kOthers;
  static constexpr Side kOther = kOwn == Side::kQueries ? Side::kKeys : Side::kQueries;

  // A buffer in shared memory that holds a tile of the other side, from row `first` of the
  // sequence.
  struct TileBuffer {
    int first;
    Element* a;  // The keys, or the queries.
    Element* b;  // The values, or the output's gradients.
    float* log_sums;
    float* mean_grads;
    uint8_t* kept;  // The dropout mask, with one byte for each query and 8 keys.
  };

  __device__ __forceinline__ explicit AttentionBlock(const AttentionJob& job) : job_(job) {
    const unsigned heads = kOwn == Side::kQueries ? job.heads : job.heads / job.group;
    const int tile = blockIdx.x % job.tiles;
    unsigned rest = blockIdx.x / job.tiles;
    first_output_ = rest % job.slices * Math::kOutputs;
    rest /= job.slices;
    head_ = rest % heads;
    const unsigned sequence = rest / heads;
    start_ = {job.offsets[sequence], job.key_offsets[sequence]};
    length_ = {job.offsets[sequence + 1] - start_.query,
               job.key_offsets[sequence + 1] - start_.key};
    // Under a causal mask the last queries and the first keys have the most to do, so their blocks
    // start first.
    first_ = (kOwn == Side::kQueries ? job.tiles - 1 - tile : tile) * rows();
    others_begin_ = kOwn == Side::kKeys && job.causal ? FirstQueryFrom(first_) : 0;
  }

  __device__ __forceinline__ bool is_empty() const { return first_ >= length_.Of(kOwn); }
  __device__ __forceinline__ int head() const { return head_; }
  __device__ __forceinline__ bool is_first_slice() const { return first_output_ == 0; }

  // The block's rows meet the rows of the other side in other_tiles() tiles, from row
  // others_begin() on.
  __device__ __forceinline__ int others_begin() const { return others_begin_; }
  __device__ __forceinline__ int other_tiles() const {
    int end = length_.Of(kOther);
    if (kOwn == Side::kQueries && job_.causal)
      end = Least(end, PositionOf(first_ + rows() - 1) + 1);
    return (end - others_begin() + kOthers - 1) / kOthers;
  }

  // Returns the token of one of this lane's two rows, or -1 if the row is beyond the sequence.
  __device__ __forceinline__ int64_t TokenOf(int half) const {
    return TokenAt(kOwn, first_ + OwnRow(half));
  }
  __device__ __forceinline__ int64_t TokenAt(Side side, int row) const {
    return row < length_.Of(side) ? start_.Of(side) + row : -1;
  }

  // Starts to fill the block's own tile number `index` with rows of `from`, and returns this warp's
  // part of the tile.
  __device__ __forceinline__ const Element* FillOwn(int index, const Rows& from) const {
    Element* const tile = OwnTile(index);
    Math::Fill(tile, rows(), RowsOf(from, first_, head_, kOwn));
    return tile + Warp() * kWarpRows * Math::Stride(job_.head_size);
  }

  __device__ __forceinline__ TileBuffer BufferOf(int turn, int first) const {
    const int stride = Math::Stride(job_.head_size);
    auto* const a = reinterpret_cast<Element*>(
        Shared<std::byte>() + turn % 2 * TileMemory<Math>::BufferBytes(job_.head_size));
    auto* const numbers = reinterpret_cast<float*>(a + 2 * kOthers * stride);
    return {first,
            a,
            a + kOthers * stride,
            numbers,
            numbers + kOthers,
            reinterpret_cast<uint8_t*>(numbers + 2 * kOthers)};
  }

  // Starts to fill `buffer` with rows of `a` and `b`, and draws its dropout mask meanwhile.
  __device__ __forceinline__ void Fill(const TileBuffer& buffer, const Rows& a, const Rows& b,
                                       int query_head) const {
    const int head = kOther == Side::kKeys ? query_head / job_.group : query_head;
    Math::Fill(buffer.a, kOthers, RowsOf(a, buffer.first, head, kOther));
    Math::Fill(buffer.b, kOthers, RowsOf(b, buffer.first, head, kOther));
    if (!job_.drop.drops()) return;
    const Pair origin = PairOf(first_, buffer.first);
    const int blocks = PairOf(rows(), kOthers).key / 8;
    for (int i = threadIdx.x; i < rows() * kOthers / 8; i += blockDim.x) {
      const int64_t token = TokenAt(Side::kQueries, origin.query + i / blocks);
      buffer.kept[i] = token < 0 ? 0
                                 : job_.drop.KeptBits(token, job_.first_head + query_head,
                                                      origin.key / 8 + i % blocks);
    }
  }

  // Returns the scaled scores times log2(e), so that exp2 applies to them. A score is -inf where
  // the query does not see the key.
  __device__ __forceinline__ Scores ScoresOf(const Element* own, const TileBuffer& buffer,
                                             int query_head) const {
    constexpr float kLog2OfE = 1.44269504F;
    Scores scores = Dots(own, buffer.a);
    const float factor = job_.scale * kLog2OfE;
    scores.ForEach([&](int block, int i, int, int) { scores.values[block][i] *= factor; });
    const Pair first = PairOf(first_, buffer.first);
    const Pair last = PairOf(first_ + rows() - 1, buffer.first + kOthers - 1);
    if (job_.bias != nullptr) {
      const float* const middle = job_.bias + MiddleOfBias(query_head);
      scores.ForEach([&](int block, int i, int half, int column) {
        const int distance = DistanceOf(buffer, half, column);
        scores.values[block][i] +=
            kLog2OfE * middle[Least(-Least(-distance, job_.reach), job_.reach)];
      });
    }
    if (job_.key_mask == nullptr && last.query < length_.query && last.key < length_.key &&
        (!job_.causal || last.key <= PositionOf(first.query))) {
      return scores;
    }
    scores.ForEach([&](int block, int i, int half, int column) {
      const auto [query, key] = PairOf(first_ + OwnRow(half), buffer.first + column);
      const bool sees = query < length_.query && key < length_.key &&
                        (!job_.causal || key <= PositionOf(query)) &&
                        (job_.key_mask == nullptr || job_.key_mask[start_.key + key] != 0);
      if (!sees) scores.values[block][i] = -INFINITY;
    });
    return scores;
  }

  // Adds `grads`, the gradients of the scores, to `job.bias_terms`, in a block that owns queries.
  // Within the bias's reach, a query meets each distance once. The terms beyond it are summed by
  // one lane of the query's quad.
  __device__ __forceinline__ void AddBiasTerms(const TileBuffer& buffer,
                                               const Scores& grads) const {
    if (job_.bias_terms == nullptr || !is_first_slice()) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool is_query = TokenOf(row) >= 0;
      float* const middle =
          job_.bias_terms + MiddleOfBias((is_query ? TokenOf(row) : 0) * job_.heads + head_);
      float before = 0;
      float after = 0;
      grads.ForEach([&](int block, int i, int half, int column) {
        if (half != row || !is_query) return;
        const int distance = DistanceOf(buffer, half, column);
        if (distance <= -job_.reach) {
          before += grads.values[block][i];
        } else if (distance >= job_.reach) {
          after += grads.values[block][i];
        } else {
          middle[distance] = grads.values[block][i];
        }
      });
      before = ReduceLanes<kQuad>(before, Plus());
      after = ReduceLanes<kQuad>(after, Plus());
      if (!is_query || Lane() % kQuad != 0) continue;
      middle[-job_.reach] += before;
      middle[job_.reach] += after;
    }
  }

  __device__ __forceinline__ void Drop(const TileBuffer& buffer, Scores& x) const {
    if (!job_.drop.drops()) return;
    const int blocks = PairOf(rows(), kOthers).key / 8;
    x.ForEach([&](int block, int i, int half, int column) {
      const auto [query, key] = PairOf(OwnRow(half), column);
      x.values[block][i] *= job_.drop.Factor(buffer.kept[query * blocks + key / 8], key % 8);
    });
  }

  __device__ __forceinline__ Scores Dots(const Element* own, const Element* other) const {
    return Math::Dots(own, other, job_.head_size);
  }

  __device__ __forceinline__ void AddRows(const Scores& weights, const Element* other,
                                          Sums& sums) const {
    Math::AddRows(weights, other, job_.head_size, first_output_, sums);
  }

  // Stores this lane's two rows of `sums` in `to`, each multiplied by its element of `factors`.
  __device__ __forceinline__ void Store(const Sums& sums, const float (&factors)[2],
                                        const Rows& to) const {
    sums.ForEach([&](int block, int i, int half, int column) {
      if (i % 2 != 0 || TokenOf(half) < 0) return;
      column += first_output_;
      Math::StorePair(to, TokenOf(half), int64_t{head_} * job_.head_size + column,
                      job_.head_size - column, sums.values[block][i] * factors[half],
                      sums.values[block][i | 1] * factors[half]);
    });
  }

 private:
  struct Pair {
    int query;
    int key;

    __device__ __forceinline__ int Of(Side side) const {
      return side == Side::kQueries ? query : key;
    }
  };

  static __device__ __forceinline__ Pair PairOf(int own, int other) {
    return kOwn == Side::kQueries ? Pair{own, other} : Pair{other, own};
  }
  static __device__ __forceinline__ int rows() { return blockDim.x / kLanes * kWarpRows; }
  static __device__ __forceinline__ int OwnRow(int half) {
    return Warp() * kWarpRows + Scores::RowOf(half);
  }

  // Returns the position of `query` among the keys. A query beyond the sequence, which must not be
  // empty, gets the position of the last one.
  __device__ __forceinline__ int PositionOf(int query) const {
    query = Least(query, length_.query - 1);
    return job_.positions != nullptr ? job_.positions[start_.query + query] : query;
  }

  __device__ __forceinline__ int FirstQueryFrom(int position) const {
    int begin = 0;
    for (int end = length_.query; begin < end;) {
      const int middle = begin + (end - begin) / 2;
      if (PositionOf(middle) < position) {
        begin = middle + 1;
      } else {
        end = middle;
      }
    }
    return begin;
  }

  __device__ __forceinline__ int DistanceOf(const TileBuffer& buffer, int half, int column) const {
    const auto [query, key] = PairOf(first_ + OwnRow(half), buffer.first + column);
    return key - PositionOf(query);
  }

  __device__ __forceinline__ int64_t MiddleOfBias(int64_t row) const {
    return row * (2 * job_.reach + 1) + job_.reach;
  }

  __device__ __forceinline__ Element* OwnTile(int index) const {
    return reinterpret_cast<Element*>(Shared<std::byte>() +
                                      TileMemory<Math>::Bytes(job_.head_size, index * rows()));
  }

  __device__ __forceinline__ HeadRows RowsOf(const Rows& x, int first, int head, Side side) const {
    return {x,
            int64_t{start_.Of(side)} + first,
            length_.Of(side) - first,
            int64_t{head} * job_.head_size,
            job_.head_size,
            side == Side::kKeys ? job_.key_mask : nullptr};
  }

  const AttentionJob& job_;
  Pair start_;  // The sequence's first row among all queries and among all keys.
  Pair length_;
  int others_begin_;
  int first_;  // The block's first row, counted from the start of the sequence.
  int head_;
  int first_output_;
};

// Calls use(turn) for each of `turns`, while fill(turn + 1) loads the other buffer. The one barrier
// ensures both that a buffer is full, and that all warps are done with the one before it.
template <typename Fill, typename Use>
__device__ __forceinline__ void Overlapped(int turns, Fill fill, Use use) {
  if (turns > 0) fill(0);
  // The loop runs even with no turns, since the copies into the block's own tiles must end before
  // the block does.
  for (int turn = 0; turn == 0 || turn < turns; ++turn) {
    AwaitSharedCopies();
    __syncthreads();
    if (turn + 1 < turns) fill(turn + 1);
    if (turn < turns) use(turn);
  }
}

}  // namespace shardkeep::cuda
