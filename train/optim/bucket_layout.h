#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ckpt/base/bytes.h"

namespace shardkeep::train {

// Places in one flat array, in elements. Parameters start at multiples of 128 bytes, and run on
// from one bucket into the next. Each bucket is one equal shard for each rank.
struct BucketLayout {
  std::vector<Range> parameters;
  std::vector<Range> buckets;  // Without gaps.
};

// As apex's DistributedFusedAdam lays them out, except that the last bucket is no larger than it
// needs to be.
BucketLayout LayOutBuckets(std::span<const int64_t> sizes, int64_t element_bytes,
                           int64_t bucket_bytes, int ranks);

inline Range ShardOf(Range bucket, int ranks, int rank) {
  const int64_t size = bucket.size() / ranks;
  return {bucket.begin + rank * size, bucket.begin + (rank + 1) * size};
}

}  // namespace shardkeep::train
