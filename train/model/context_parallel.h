// The communication that attention needs under context parallelism.
#pragma once

#include "train/device/collectives.h"
#include "train/device/memory.h"
#include "train/device/ops.h"
#include "train/model/tokens.h"

namespace shardkeep::train {

// Exchanges keys and values for sequences that are split between ranks. Each rank keeps its
// queries, and gathers all keys and values in each layer's forward pass, frees them, and gathers
// them again in its backward pass. So a query meets its keys in the same order as on a single rank,
// and no softmax has to be merged.
class ContextParallel {
 public:
  ContextParallel(Collectives& ranks, Ops& ops, Memory& memory)
      : ranks_(ranks), ops_(ops), memory_(memory) {}

  bool splits_sequences() const { return ranks_.size() > 1; }

  // Takes `own`, with a row for each of this rank's `tokens`, and returns the rows of all ranks in
  // the order of the keys. The result may borrow `own`.
  Buffer Gather(const Tokens& tokens, const Matrix& own) const {
    if (!splits_sequences()) return Buffer::Borrow(own);
    const Buffer by_rank = TakeForAll(tokens, own);
    ops_.Copy(own, Mine(by_rank));
    ranks_.Await(ranks_.AllGather(Mine(by_rank), by_rank));
    Buffer keys = TakeForKeys(tokens, own);
    ops_.Embed({tokens.token_of_key, 0, by_rank}, false, keys);
    return keys;
  }

  // Returns a buffer for the gradient of what Gather returns. The buffer may borrow `own_grad`.
  Buffer NewGrad(const Tokens& tokens, const Matrix& own_grad) const {
    return splits_sequences() ? TakeForKeys(tokens, own_grad) : Buffer::Borrow(own_grad);
  }

  // Sums `grad`, which NewGrad returned, over the ranks, and writes this rank's rows of the sum to
  // `own_grad`.
  void Scatter(const Tokens& tokens, const Matrix& grad, const Matrix& own_grad) const {
    if (!splits_sequences()) return;
    const Buffer by_rank = TakeForAll(tokens, own_grad);
    ops_.Embed({tokens.key_of_token, 0, grad}, false, by_rank);
    ranks_.Await(ranks_.ReduceScatter(by_rank, Mine(by_rank)));
    ops_.Copy(Mine(by_rank), own_grad);
  }

 private:
  Buffer TakeForAll(const Tokens& tokens, const Matrix& like) const {
    return memory_.Take(like.dtype, tokens.extent * ranks_.size(), like.columns);
  }
  Buffer TakeForKeys(const Tokens& tokens, const Matrix& like) const {
    return memory_.Take(like.dtype,
                        Extent{tokens.token_of_key.size(), tokens.extent.capacity * ranks_.size()},
                        like.columns);
  }
  Matrix Mine(const Matrix& by_rank) const {
    const int64_t rows = by_rank.rows / ranks_.size();
    return by_rank.Rows(ranks_.rank() * rows, rows);
  }

  Collectives& ranks_;
  Ops& ops_;
  Memory& memory_;
};

}  // namespace shardkeep::train
