// The communication of tensor parallelism and sequence parallelism.
#pragma once

#include <utility>

#include "train/device/collectives.h"
#include "train/device/memory.h"

namespace shardkeep::train {

// Moves activations into and out of a tensor-parallel region. Inside a region, each rank has all
// tokens and some of the features. Outside it has all features, of all tokens or, under sequence
// parallelism, of its share of them. Enter is the backward pass of Leave, and Leave that of Enter.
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

  // Takes a vector with an element for each token, and returns the part for the tokens that this
  // rank has outside a region.
  Matrix Outside(const Matrix& per_token) const {
    if (!splits_tokens_) return per_token;
    const int64_t share = per_token.columns / ranks_.size();
    return per_token.Columns(ranks_.rank() * share, share);
  }

  Extent Outside(Extent tokens) const { return splits_tokens_ ? tokens / ranks_.size() : tokens; }

  // Returns `x` with the rows of all tokens, which it gathers under sequence parallelism. The
  // result may borrow `x`.
  Buffer Enter(const Buffer& x) const {
    if (!splits_tokens_) return Buffer::Borrow(x);
    Buffer all = memory_.Take(x.dtype, x.extent() * ranks_.size(), x.columns);
    ranks_.Await(ranks_.AllGather(x, all));
    return all;
  }

  // Starts to sum `term` over the ranks. FinishLeaving returns this rank's rows of the sum, and
  // work that is queued between the two calls overlaps with the communication.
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
