// How context parallelism divides a sequence. It is padded and cut into 2 · cp slices, of which
// rank r takes slice r and slice 2 · cp - 1 - r, so that causal attention costs all ranks the same.
#pragma once

#include <array>
#include <cstdint>

#include "ckpt/base/bytes.h"
#include "train/data/packing.h"

namespace shardkeep::train {

class ZigZag {
 public:
  explicit ZigZag(int ranks) : ranks_(ranks) {}

  // A single rank pads nothing.
  int64_t Padded(int64_t length) const { return ranks_ > 1 ? RoundUp(length, 2 * ranks_) : length; }

  // The positions that a rank has of a sequence, in their order. Some may be padding.
  std::array<Range, 2> SlicesOf(int64_t length, int rank) const;

  // A rank's share of a pack that is whole. Padding has `pad_id` and no label.
  TokenPack Shard(TokenPack whole, int rank, int32_t pad_id) const;
  MicroBatch Shard(MicroBatch whole, int rank, int32_t pad_id) const;

 private:
  int64_t ranks_;
};

}  // namespace shardkeep::train
