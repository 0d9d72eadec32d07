// The code that the three attention kernels share: the place where a block works, its shared
// memory, and its loop over tiles.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/attention_math.cuh"
#include "cuda/kernels/drop_mask.cuh"

namespace shardkeep::cuda {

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
  // If true, the scale may wait for the FMA that feeds the exponential. It must be positive, or it
  // would change the order of the scores, and there must be no bias, which is added after it.
  bool folds_scale = false;
  bool has_plain_tiles = false;  // If false, no tile is plain, as Tile defines that.
  int tiles = 0;                 // The number of blocks along the longest sequence.
  int slices = 0;                // The number of blocks along one head's elements.
};

enum class Side : uint8_t { kQueries, kKeys };

// The number of one query and of one key, or some other figure for each side.
struct SidePair {
  int query;
  int key;

  __device__ __forceinline__ int Of(Side side) const {
    return side == Side::kQueries ? query : key;
  }
};

// One query's elements of AttentionJob's `log_sums` and `mean_grads`.
struct Softmax {
  float log_sum;
  float mean_grad;
};

// A tile of the other side in shared memory. In a plain tile, every query sees every key, and there
// is no bias and no dropout. The code for such tiles is compiled apart, and has no branches.
template <typename Math, bool kIsPlain>
struct Tile {
  // The first rows of the tile and of this warp, each counted from the start of the sequence.
  int first;
  int first_own;
  int query_head;
  typename Math::Element* a;  // The keys, or the queries.
  typename Math::Element* b;  // The values, or the output's gradients.
  Softmax* softmaxes;         // Only a tile of queries has these.
  // The dropout mask between the tile and the block's own rows, as [words of keys, queries].
  typename Math::KeptWord* kept;
};

// Computes the size of a block's shared memory, which holds two buffers for tiles of the other
// side, and then its own tiles.
template <typename Math>
struct TileMemory {
  static constexpr int kKeptBytes = kMostAttentionWarps * Math::kWarpRows * Math::kOthers / 8;

  static constexpr int RowBytes(int head_size) {
    return Math::Stride(head_size) * static_cast<int>(sizeof(typename Math::Element));
  }
  static constexpr int BufferBytes(int head_size) {
    return Math::kOthers * (2 * RowBytes(head_size) + static_cast<int>(sizeof(Softmax))) +
           kKeptBytes;
  }
  static constexpr int Bytes(int head_size, int own_rows) {
    return own_rows * RowBytes(head_size) + 2 * BufferBytes(head_size);
  }
};

// Waits until the tiles that the block has started to fill are full. The same barrier ensures that
// all warps are done with the tile before.
__device__ __forceinline__ void AwaitTiles() {
  AwaitSharedCopies();
  __syncthreads();
}

// One thread block's view of the work. A block owns a tile of the rows of side kOwn, in one head of
// one sequence. A kernel calls FillOwn, FillFirstTile, AwaitTiles, Own, ForEachTile and Store, in
// that order.
template <typename Math, Side kOwn>
class AttentionBlock {
 public:
  using Element = typename Math::Element;
  using Scores = typename Math::Scores;
  using Sums = typename Math::Sums;
  static constexpr int kOthers = Math::kOthers;
  static constexpr Side kOther = kOwn == Side::kQueries ? Side::kKeys : Side::kQueries;
  static constexpr int kKeysPerWord = 8 * sizeof(typename Math::KeptWord);

  __device__ __forceinline__ explicit AttentionBlock(const AttentionJob& job) : job_(job) {
    const unsigned heads = kOwn == Side::kQueries ? job.heads : job.heads / job.group;
    const int tile = blockIdx.x % job.tiles;
    unsigned rest = blockIdx.x / job.tiles;
    if constexpr (!Math::kUsesTensorCores) {
      first_output_ = rest % job.slices * Math::kOutputs;
      rest /= job.slices;
    }
    head_ = rest % heads;
    key_head_ = kOwn == Side::kQueries ? head_ / job.group : head_;
    const unsigned sequence = rest / heads;
    start_ = {job.offsets[sequence], job.key_offsets[sequence]};
    length_ = {job.offsets[sequence + 1] - start_.query,
               job.key_offsets[sequence + 1] - start_.key};
    // Under a causal mask the last queries and the first keys have the most to do, so their blocks
    // start first.
    first_ = (kOwn == Side::kQueries ? job.tiles - 1 - tile : tile) * rows();
    FindTiles();
  }

  __device__ __forceinline__ const AttentionJob& job() const { return job_; }
  __device__ __forceinline__ bool is_empty() const { return first_ >= length_.Of(kOwn); }
  __device__ __forceinline__ int head() const { return head_; }
  __device__ __forceinline__ bool is_first_slice() const { return first_output_ == 0; }
  __device__ __forceinline__ SidePair start() const { return start_; }
  __device__ __forceinline__ SidePair length() const { return length_; }

  static __device__ __forceinline__ int rows() {
    return Math::Threads() / kLanes * Math::kWarpRows;
  }
  static __device__ __forceinline__ SidePair PairOf(int own, int other) {
    return kOwn == Side::kQueries ? SidePair{own, other} : SidePair{other, own};
  }

  // These return the token of one of this lane's rows. If the row is beyond the sequence, the first
  // returns -1, and the second the sequence's last token.
  __device__ __forceinline__ int64_t TokenOf(int row) const {
    return TokenAt(kOwn, first_of_warp() + Scores::RowOf(row));
  }
  __device__ __forceinline__ int64_t NearestTokenOf(int row) const {
    return start_.Of(kOwn) + Least(first_of_warp() + Scores::RowOf(row), length_.Of(kOwn) - 1);
  }

  // Returns the position of `query` among the keys. A query beyond the sequence, which must not be
  // empty, gets the position of the last one.
  __device__ __forceinline__ int PositionOf(int query) const {
    query = Least(query, length_.query - 1);
    return job_.positions != nullptr ? job_.positions[start_.query + query] : query;
  }

  // Starts to fill the block's own tile number `index` with rows of `from`.
  __device__ __forceinline__ void FillOwn(int index, const Rows& from) const {
    Math::Fill(OwnTile(index), rows(), RowsOf(from, first_, head_, kOwn));
  }

  __device__ __forceinline__ void FillFirstTile() const {
    if (begin_ < end_) Fill(TileIn<false>(0, begin_, first_query_head()));
  }

  // Returns this warp's part of the block's own tile number `index`.
  __device__ __forceinline__ typename Math::Own Own(int index) const {
    return Math::OwnOf(OwnTile(index) + Warp() * Math::kWarpRows * Math::Stride(job_.head_size));
  }

  // Calls use(tile) for the tiles of the other side that this warp's rows meet, in each query head
  // of the block, while the next tile arrives in the other buffer.
  template <typename Use>
  __device__ __forceinline__ void ForEachTile(Use use) const {
    int buffer = 0;  // The offset of the buffer that is full.
    int first = begin_;
    int head = first_query_head();
    while (first < end_) {
      if constexpr (Math::kUsesTensorCores) {
        if (job_.has_plain_tiles && first >= plain_begin_ && first < plain_end_) {
          UsePlainTiles(buffer, first, head, use);
        }
      }
      auto tile = TileIn<false>(buffer, first, head);
      // The shuffle changes no value. It keeps the compiler from computing the masks' addresses
      // before the loop, where they would take registers that the plain tiles need.
      tile.first_own = __shfl_sync(kAllLanes, tile.first_own, 0);
      buffer = OtherBuffer(buffer);
      first += kOthers;
      bool is_last = first >= end_;
      if (kOwn == Side::kKeys && is_last) {
        first = begin_;
        is_last = ++head == first_query_head() + job_.group;
      }
      if (!is_last) Fill(TileIn<false>(buffer, first, head));
      if (WarpMeets(tile)) use(tile);
      if (is_last) return;
      AwaitTiles();
    }
  }

  __device__ __forceinline__ Scores Dots(const typename Math::Own& own,
                                         const Element* other) const {
    return Math::Dots(own, other, job_.head_size);
  }

  __device__ __forceinline__ void AddRows(const Scores& weights, const Element* other,
                                          Sums& sums) const {
    Math::AddRows(weights, other, job_.head_size, first_output_, sums);
  }

  // Stores each of this lane's rows of `sums` in `to`, multiplied by factor_of(row).
  template <typename Factor>
  __device__ __forceinline__ void Store(const Sums& sums, const Rows& to, Factor factor_of) const {
    const int first = first_output_ + Sums::ColumnOf(0);
    const int64_t column = int64_t{Opaque(head_)} * job_.head_size + first;
#pragma unroll
    for (int row = 0; row < Sums::kLaneRows; ++row) {
      const int64_t token = TokenOf(row);
      if (token < 0) continue;
#pragma unroll
      for (int i = 0; i < Sums::kLaneColumns; i += 2) {
        const int at = Sums::StepOf(i);
        Math::StorePair(to, token, column + at, job_.head_size - first - at,
                        sums(row, i) * factor_of(row), sums(row, i + 1) * factor_of(row));
      }
    }
  }

 private:
  __device__ __forceinline__ void FindTiles() {
    end_ = length_.Of(kOther);
    // The loop over plain tiles also fills the next tile unchecked, so that must be whole too.
    plain_end_ = end_ - 2 * kOthers + 1;
    if (!job_.causal || is_empty()) return;
    if constexpr (kOwn == Side::kQueries) {
      end_ = Least(end_, PositionOf(first_ + rows() - 1) + 1);
      plain_end_ = Least(plain_end_, PositionOf(first_) + 1 - kOthers);
    } else {
      begin_ = FirstQueryFrom(first_);
      plain_begin_ = FirstQueryFrom(first_ + rows() - 1);
    }
  }

  __device__ __forceinline__ int FirstQueryFrom(int position) const {
    if (job_.positions == nullptr) return Least(position, length_.query);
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

  __device__ __forceinline__ int first_of_warp() const { return first_ + Warp() * Math::kWarpRows; }
  __device__ __forceinline__ int first_query_head() const {
    return kOwn == Side::kQueries ? head_ : head_ * job_.group;
  }

  // Uses the tiles from row `first` to plain_end_, of which there must be one, and advances
  // `buffer` and `first` to the tile after them.
  template <typename Use>
  __device__ __forceinline__ void UsePlainTiles(int& buffer, int& first, int head, Use use) const {
    typename Math::Reader a(RowsOfA(first + kOthers, head));
    typename Math::Reader b(RowsOfB(first + kOthers, head));
    const float* softmax =
        kOther == Side::kQueries ? SoftmaxSource(first + kOthers, head) : nullptr;
#pragma unroll 1
    do {
      const auto next = TileIn<true>(OtherBuffer(buffer), first + kOthers, head);
      a.template Fill<true>(next.a, kOthers);
      b.template Fill<true>(next.b, kOthers);
      if constexpr (kOther == Side::kQueries) {
        FillSoftmaxes(next.softmaxes, softmax, true);
        softmax += int64_t{kOthers} * job_.heads;
      }
      use(TileIn<true>(buffer, first, head));
      buffer = OtherBuffer(buffer);
      first += kOthers;
      AwaitTiles();
    } while (first < plain_end_);
  }

  // Returns false if this warp has nothing to do in `tile`.
  __device__ __forceinline__ bool WarpMeets(const Tile<Math, false>& tile) const {
    const int first_key = PairOf(tile.first_own, tile.first).key;
    const int end_query = PairOf(tile.first_own + Math::kWarpRows, tile.first + kOthers).query;
    return tile.first_own < length_.Of(kOwn) &&
           (!job_.causal || first_key <= PositionOf(end_query - 1));
  }

  __device__ __forceinline__ int OtherBuffer(int buffer) const {
    return TileMemory<Math>::BufferBytes(job_.head_size) - buffer;
  }

  __device__ __forceinline__ int64_t TokenAt(Side side, int row) const {
    return row < length_.Of(side) ? start_.Of(side) + row : -1;
  }

  template <bool kIsPlain>
  __device__ __forceinline__ Tile<Math, kIsPlain> TileIn(int buffer, int first, int head) const {
    const int size = kOthers * Math::Stride(job_.head_size);
    auto* const a = reinterpret_cast<Element*>(Shared<std::byte>() + buffer);
    auto* const softmaxes = reinterpret_cast<Softmax*>(a + 2 * size);
    return {first,
            first_of_warp(),
            head,
            a,
            a + size,
            softmaxes,
            reinterpret_cast<typename Math::KeptWord*>(softmaxes + kOthers)};
  }

  // Starts to fill `tile`, and draws its dropout mask meanwhile.
  __device__ __forceinline__ void Fill(const Tile<Math, false>& tile) const {
    Math::Fill(tile.a, kOthers, RowsOfA(tile.first, tile.query_head));
    Math::Fill(tile.b, kOthers, RowsOfB(tile.first, tile.query_head));
    if constexpr (kOther == Side::kQueries) {
      const bool is_read = static_cast<int>(threadIdx.x / 2) < length_.query - tile.first;
      FillSoftmaxes(tile.softmaxes,
                    is_read ? SoftmaxSource(tile.first, tile.query_head) : job_.log_sums, is_read);
    }
    if (job_.drop.drops()) DrawDropout(tile.first, tile.query_head, tile.kept);
  }

  // Returns the float that this thread copies for the tile of queries that starts at row `first`.
  // Two threads share each Softmax.
  __device__ __forceinline__ const float* SoftmaxSource(int first, int head) const {
    static_assert(2 * kOthers <= Math::kLeastWarps * kLanes);
    const int64_t token = int64_t{start_.query} + first + threadIdx.x / 2 % kOthers;
    return (threadIdx.x % 2 == 0 ? job_.log_sums : job_.mean_grads) + (token * job_.heads + head);
  }

  static __device__ __forceinline__ void FillSoftmaxes(Softmax* to, const float* from,
                                                       bool is_read) {
    if (threadIdx.x < 2 * kOthers) {
      StartSharedCopy<4>(reinterpret_cast<float*>(to) + threadIdx.x, from, is_read);
    }
  }

  __device__ __forceinline__ void DrawDropout(int first, int query_head,
                                              typename Math::KeptWord* kept) const {
    const SidePair origin = PairOf(first_, first);
    const unsigned queries = PairOf(rows(), kOthers).query;
    const unsigned words = rows() * kOthers / kKeysPerWord;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < words; i += Math::Threads()) {
      const int query = Least<int>(origin.query + i % queries, length_.query - 1);
      const unsigned block = (origin.key + i / queries * kKeysPerWord) / 8;
      kept[i] = static_cast<typename Math::KeptWord>(job_.drop.KeptBytes<kKeysPerWord / 8>(
          start_.query + query, job_.first_head + query_head, block));
    }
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

  // These return the sources of a Tile's `a` and `b`.
  __device__ __forceinline__ HeadRows RowsOfA(int first, int query_head) const {
    return kOther == Side::kKeys ? RowsOf(job_.k, first, key_head_, kOther)
                                 : RowsOf(job_.q, first, query_head, kOther);
  }
  __device__ __forceinline__ HeadRows RowsOfB(int first, int query_head) const {
    return kOther == Side::kKeys ? RowsOf(job_.v, first, key_head_, kOther)
                                 : RowsOf(job_.dout, first, query_head, kOther);
  }

  const AttentionJob& job_;
  SidePair start_;  // The sequence's first row among all queries and among all keys.
  SidePair length_;
  int first_;  // The block's first row, counted from the start of the sequence.
  int head_;
  int key_head_;
  int first_output_ = 0;
  // The block meets the rows [begin_, end_) of the other side. If the job has plain tiles, then a
  // tile that starts in [plain_begin_, plain_end_) is plain, and is not the last.
  int begin_ = 0;
  int end_ = 0;
  int plain_begin_ = 0;
  int plain_end_ = 0;
};

}  // namespace shardkeep::cuda
