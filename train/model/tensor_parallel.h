#pragma once

#include <utility>

#include "train/device/collectives.h"
#include "train/device/memory.h"

namespace shardkeep::train {

// The borders of a tensor-parallel region. Inside, each rank has all tokens and some of the
// features. Outside it has all features, of all tokens or, under sequence parallelism, of its
// share. Entering is the backward pass of leaving, and the reverse.
class TensorParallel {
 public:
  struct Leaving {
    Buffer term;
    Buffer share;
    Collectives::Ticket ticket = 0;
  };

  TensorParallel(Collectives& ranks, bool splits_tokens, Memory& memory)
      : ranks_(ranks), splits_tokens_(splits_tokens), memory_(memory) {}

  Collectives& ranks() const { return ranks_; }
  bool splits_tokens() const { return splits_tokens_; }

  // Of a vector with an element for each token, the part for those that this rank has outside.
  Matrix Outside(const Matrix& per_token) const {
    if (!splits_tokens_) return per_token;
    const int64_t share = per_token.columns / ranks_.size();
    return per_token.Columns(ranks_.rank() * share, share);
  }

  Extent Outside(Extent tokens) const { return splits_tokens_ ? tokens / ranks_.size() : tokens; }

  // The result may borrow `x`.
  Buffer Enter(const Buffer& x) const {
    if (!splits_tokens_) return Buffer::Borrow(x);
    Buffer all = memory_.Take(x.dtype, x.extent() * ranks_.size(), x.columns);
    ranks_.Await(ranks_.AllGather(x, all));
    return all;
  }

  // Sums the ranks' terms. Work that is queued between the two halves overlaps with that.
  Leaving StartLeaving(Buffer term) const {
    Leaving leaving{std::move(term)};
    const Buffer& x = leaving.term;
    if (splits_tokens_) leaving.share = memory_.Take(x.dtype, Outside(x.extent()), x.columns);
    leaving.ticket = splits_tokens_ ? ranks_.ReduceScatter(x, leaving.share) : ranks_.AllReduce(x);
    return leaving;
  }
  Buffer FinishLeaving(Leaving leaving) const {
    ranks_.Await(leaving.ticket);
    return std::move(splits_tokens_ ? leaving.share : leaving.term);
  }
  Buffer Leave(Buffer term) const { return FinishLeaving(StartLeaving(std::move(term))); }

 private:
  Collectives& ranks_;
  bool splits_tokens_;
  Memory& memory_;
};

}  // namespace shardkeep::train
