// How context parallelism divides a sequence. The sequence is padded and cut into 2 · cp slices, of
// which rank r takes slice r and slice 2 · cp - 1 - r, so that causal attention costs all ranks the
// same.
#pragma once

#include <array>
#include <cstdint>

#include "ckpt/base/bytes.h"
#include "train/data/packing.h"

namespace shardkeep::train {

class ZigZag {
 public:
  explicit ZigZag(int ranks) : ranks_(ranks) {}

  // Returns `length` rounded up to a whole number of slices. With a single rank there is no
  // padding.
  int64_t Padded(int64_t length) const { return ranks_ > 1 ? RoundUp(length, 2 * ranks_) : length; }

  // Returns the two ranges of positions that `rank` has of a sequence of `length` tokens, in
  // ascending order. Some positions may be padding.
  std::array<Range, 2> SlicesOf(int64_t length, int rank) const;

  // These return the share that `rank` has of the unsplit `whole`. Padding has the id `pad_id` and
  // no label.
  TokenPack Shard(TokenPack whole, int rank, int32_t pad_id) const;
  MicroBatch Shard(MicroBatch whole, int rank, int32_t pad_id) const;

 private:
  int64_t ranks_;
};

}  // namespace shardkeep::train
