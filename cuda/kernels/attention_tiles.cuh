// What the three kernels of attention share: where a block works, its shared memory, and the masks.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "cuda/kernels/attention_math.cuh"
#include "cuda/kernels/drop_mask.cuh"

namespace shardkeep::cuda {

inline constexpr int kMostAttentionWarps = 4;

struct AttentionJob {
  Rows q, k, v, out, dout, dq, dk, dv;
  // [tokens, heads]: log2 of the sum of 2^score, and the dot product of `out` and `dout`.
  float* log_sums = nullptr;
  float* mean_grads = nullptr;
  const int32_t* offsets = nullptr;
  const int32_t* key_mask = nullptr;
  DropMask drop;
  int first_head = 0;
  int heads = 0;
  int group = 0;  // The query heads for each key/value head.
  int head_size = 0;
  float scale = 1;
  bool causal = false;
  int tiles = 0;   // The blocks along the longest sequence.
  int slices = 0;  // Those along a head.
};

enum class Side : uint8_t { kQueries, kKeys };

// The sizes of a block's shared memory: its own tiles, and two stages for those of the other side.
template <typename Math>
struct TileMemory {
  static constexpr int kKeptBytes = kMostAttentionWarps * kWarpRows * Math::kOthers / 8;

  static constexpr int RowBytes(int head_size) {
    return Math::Stride(head_size) * static_cast<int>(sizeof(typename Math::Element));
  }
  static constexpr int StageBytes(int head_size) {
    return 2 * Math::kOthers * (RowBytes(head_size) + static_cast<int>(sizeof(float))) + kKeptBytes;
  }
  static constexpr int Bytes(int head_size, int own_rows) {
    return own_rows * RowBytes(head_size) + 2 * StageBytes(head_size);
  }
};

// A block owns a tile of one side's rows, in one head of one sequence.
template <typename Math, Side kOwn>
class AttentionBlock {
 public:
  using Element = typename Math::Element;
  using Scores = Fragment<Math::kOthers>;
  using Sums = Fragment<Math::kOutputs>;
  static constexpr int kOthers = Math::kOthers;

  // A tile of the other side, from row `first` of the sequence.
  struct Stage {
    int first;
    Element* a;  // Keys, or queries.
    Element* b;  // Values, or the output's gradients.
    float* log_sums;
    float* mean_grads;
    uint8_t* kept;  // By query, and then by 8 keys.
  };

  __device__ __forceinline__ explicit AttentionBlock(const AttentionJob& job) : job_(job) {
    const unsigned heads = kOwn == Side::kQueries ? job.heads : job.heads / job.group;
    const int tile = blockIdx.x % job.tiles;
    unsigned rest = blockIdx.x / job.tiles;
    first_output_ = rest % job.slices * Math::kOutputs;
    rest /= job.slices;
    head_ = rest % heads;
    start_ = job.offsets[rest / heads];
    length_ = job.offsets[rest / heads + 1] - start_;
    // Under a causal mask the last queries and the first keys have the most to do, so they start.
    first_ = (kOwn == Side::kQueries ? job.tiles - 1 - tile : tile) * rows();
  }

  __device__ __forceinline__ bool is_empty() const { return first_ >= length_; }
  __device__ __forceinline__ int head() const { return head_; }
  __device__ __forceinline__ bool is_first_slice() const { return first_output_ == 0; }

  // The rows of the other side that any of the block's rows meets: [begin, end).
  __device__ __forceinline__ int others_begin() const {
    return kOwn == Side::kKeys && job_.causal ? first_ : 0;
  }
  __device__ __forceinline__ int other_tiles() const {
    const int end =
        kOwn == Side::kQueries && job_.causal ? Least(length_, first_ + rows()) : length_;
    return (end - others_begin() + kOthers - 1) / kOthers;
  }

  // The token of one of the lane's two rows, or -1 beyond the sequence.
  __device__ __forceinline__ int64_t TokenOf(int half) const {
    return TokenAt(first_ + OwnRow(half));
  }
  __device__ __forceinline__ int64_t TokenAt(int row) const {
    return row < length_ ? start_ + row : -1;
  }

  // Starts to fill one of the block's own tiles, and returns the warp's part of it.
  __device__ __forceinline__ const Element* FillOwn(int index, const Rows& from) const {
    Element* const tile = OwnTile(index);
    Math::Fill(tile, rows(), RowsOf(from, first_, head_, kOwn));
    return tile + Warp() * kWarpRows * Math::Stride(job_.head_size);
  }

  __device__ __forceinline__ Stage StageOf(int turn, int first) const {
    const int stride = Math::Stride(job_.head_size);
    auto* const a = reinterpret_cast<Element*>(
        Shared<std::byte>() + turn % 2 * TileMemory<Math>::StageBytes(job_.head_size));
    auto* const numbers = reinterpret_cast<float*>(a + 2 * kOthers * stride);
    return {first,
            a,
            a + kOthers * stride,
            numbers,
            numbers + kOthers,
            reinterpret_cast<uint8_t*>(numbers + 2 * kOthers)};
  }

  // Starts to fill a stage's tiles, and draws its dropout mask meanwhile.
  __device__ __forceinline__ void Fill(const Stage& stage, const Rows& a, const Rows& b,
                                       int query_head) const {
    constexpr Side kOther = kOwn == Side::kQueries ? Side::kKeys : Side::kQueries;
    const int head = kOther == Side::kKeys ? query_head / job_.group : query_head;
    Math::Fill(stage.a, kOthers, RowsOf(a, stage.first, head, kOther));
    Math::Fill(stage.b, kOthers, RowsOf(b, stage.first, head, kOther));
    if (!job_.drop.drops()) return;
    const Pair origin = PairOf(first_, stage.first);
    const int blocks = PairOf(rows(), kOthers).key / 8;
    for (int i = threadIdx.x; i < rows() * kOthers / 8; i += blockDim.x) {
      const int64_t token = TokenAt(origin.query + i / blocks);
      stage.kept[i] = token < 0 ? 0
                                : job_.drop.KeptBits(token, job_.first_head + query_head,
                                                     origin.key / 8 + i % blocks);
    }
  }

  // In powers of 2, and -inf where the query does not see the key.
  __device__ __forceinline__ Scores ScoresOf(const Element* own, const Stage& stage) const {
    constexpr float kLog2OfE = 1.44269504F;
    Scores scores = Dots(own, stage.a);
    const float factor = job_.scale * kLog2OfE;
    scores.ForEach([&](int block, int i, int, int) { scores.values[block][i] *= factor; });
    const Pair first = PairOf(first_, stage.first);
    const Pair last = PairOf(first_ + rows() - 1, stage.first + kOthers - 1);
    if (job_.key_mask == nullptr && last.query < length_ && last.key < length_ &&
        (!job_.causal || last.key <= first.query)) {
      return scores;
    }
    scores.ForEach([&](int block, int i, int half, int column) {
      const auto [query, key] = PairOf(first_ + OwnRow(half), stage.first + column);
      const bool sees = query < length_ && key < length_ && (!job_.causal || key <= query) &&
                        (job_.key_mask == nullptr || job_.key_mask[start_ + key] != 0);
      if (!sees) scores.values[block][i] = -INFINITY;
    });
    return scores;
  }

  __device__ __forceinline__ void Drop(const Stage& stage, Scores& x) const {
    if (!job_.drop.drops()) return;
    const int blocks = PairOf(rows(), kOthers).key / 8;
    x.ForEach([&](int block, int i, int half, int column) {
      const auto [query, key] = PairOf(OwnRow(half), column);
      x.values[block][i] *= job_.drop.Factor(stage.kept[query * blocks + key / 8], key % 8);
    });
  }

  __device__ __forceinline__ Scores Dots(const Element* own, const Element* other) const {
    return Math::Dots(own, other, job_.head_size);
  }

  __device__ __forceinline__ void AddRows(const Scores& weights, const Element* other,
                                          Sums& sums) const {
    Math::AddRows(weights, other, job_.head_size, first_output_, sums);
  }

  // Each of the lane's two rows times its factor.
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
  };

  static __device__ __forceinline__ Pair PairOf(int own, int other) {
    return kOwn == Side::kQueries ? Pair{own, other} : Pair{other, own};
  }
  static __device__ __forceinline__ int rows() { return blockDim.x / kLanes * kWarpRows; }
  static __device__ __forceinline__ int OwnRow(int half) {
    return Warp() * kWarpRows + Scores::RowOf(half);
  }

  __device__ __forceinline__ Element* OwnTile(int index) const {
    return reinterpret_cast<Element*>(Shared<std::byte>() +
                                      TileMemory<Math>::Bytes(job_.head_size, index * rows()));
  }

  __device__ __forceinline__ HeadRows RowsOf(const Rows& x, int first, int head, Side side) const {
    return {x,
            int64_t{start_} + first,
            length_ - first,
            int64_t{head} * job_.head_size,
            job_.head_size,
            side == Side::kKeys ? job_.key_mask : nullptr};
  }

  const AttentionJob& job_;
  int start_;  // Of the sequence, among the tokens.
  int length_;
  int first_;  // Of the block's rows, in the sequence.
  int head_;
  int first_output_;
};

// Uses each turn's stage while the next is being filled. The barrier says both that a stage is
// full, and that all warps are done with the one before it.
template <typename Fill, typename Use>
__device__ __forceinline__ void Overlapped(int turns, Fill fill, Use use) {
  fill(0);
  for (int turn = 0; turn < turns; ++turn) {
    AwaitSharedCopies();
    __syncthreads();
    if (turn + 1 < turns) fill(turn + 1);
    use(turn);
  }
}

}  // namespace shardkeep::cuda
