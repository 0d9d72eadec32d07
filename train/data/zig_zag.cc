#include "train/data/zig_zag.h"

#include <utility>

#include "train/device/ops.h"

namespace shardkeep::train {

std::array<Range, 2> ZigZag::SlicesOf(int64_t length, int rank) const {
  if (ranks_ == 1) return {Range{0, length}, Range{length, length}};
  const int64_t size = Padded(length) / (2 * ranks_);
  const int64_t mirror = 2 * ranks_ - 1 - rank;
  return {Range{rank * size, (rank + 1) * size}, Range{mirror * size, (mirror + 1) * size}};
}

TokenPack ZigZag::Shard(TokenPack whole, int rank, int32_t pad_id) const {
  if (ranks_ == 1) return whole;
  const std::vector<int32_t> ids = std::exchange(whole.ids, {});
  const std::vector<int32_t> labels = std::exchange(whole.labels, {});
  TokenPack shard = std::move(whole);
  shard.positions.clear();
  shard.capacity = Padded(shard.capacity) / ranks_;
  for (int64_t i = 0; i < shard.sequences(); ++i) {
    const int64_t start = shard.cu_seqlens[i];
    const int64_t length = shard.cu_seqlens[i + 1] - start;
    shard.cu_seqlens_padded[i + 1] =
        shard.cu_seqlens_padded[i] + static_cast<int32_t>(Padded(length));
    for (const Range slice : SlicesOf(length, rank)) {
      for (int64_t position = slice.begin; position < slice.end; ++position) {
        shard.ids.push_back(position < length ? ids[start + position] : pad_id);
        shard.labels.push_back(position < length ? labels[start + position] : kNoLabel);
        shard.positions.push_back(static_cast<int32_t>(position));
      }
    }
  }
  return shard;
}

MicroBatch ZigZag::Shard(MicroBatch whole, int rank, int32_t pad_id) const {
  return {whole.first_sample, Shard(std::move(whole.tokens), rank, pad_id),
          Shard(std::move(whole.source), rank, pad_id)};
}

}  // namespace shardkeep::train
