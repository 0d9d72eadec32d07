#include "train/optim/bucket_layout.h"

#include <algorithm>

namespace shardkeep::train {

BucketLayout LayOutBuckets(std::span<const int64_t> sizes, int64_t element_bytes,
                           int64_t bucket_bytes, int ranks) {
  const int64_t alignment = 128 / element_bytes;
  const int64_t shard =
      std::max(alignment, RoundDown(bucket_bytes / element_bytes / ranks, alignment));
  BucketLayout layout;
  int64_t end = 0;
  for (const int64_t size : sizes) {
    const int64_t begin = RoundUp(end, alignment);
    end = begin + size;
    layout.parameters.push_back({begin, end});
  }
  end = RoundUp(end, alignment * ranks);
  for (int64_t begin = 0; begin < end; begin += shard * ranks) {
    layout.buckets.push_back({begin, std::min(end, begin + shard * ranks)});
  }
  return layout;
}

}  // namespace shardkeep::train
