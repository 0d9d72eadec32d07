// Plans where parameters and gradient buckets lie in one flat array.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep::train {

// Ranges of elements in one flat array. Parameters start at multiples of 128 bytes, and may span
// several buckets. Each bucket consists of one equal shard for each rank.
struct BucketLayout {
  std::vector<Range> parameters;
  std::vector<Range> buckets;  // The buckets, which follow each other without gaps.
};

// Returns the layout for parameters of the given `sizes`, in buckets of about `bucket_bytes` that
// are sharded over `ranks`. It is that of apex's DistributedFusedAdam, except that the last bucket
// is no larger than it needs to be.
BucketLayout LayOutBuckets(std::span<const int64_t> sizes, int64_t element_bytes,
                           int64_t bucket_bytes, int ranks);

inline Range ShardOf(Range bucket, int ranks, int rank) {
  const int64_t size = bucket.size() / ranks;
  return {bucket.begin + rank * size, bucket.begin + (rank + 1) * size};
}

}  // namespace shardkeep::train
