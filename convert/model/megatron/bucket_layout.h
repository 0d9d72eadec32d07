// Works out which parameter lies where in the distributed optimizer's buckets.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "ckpt/model/source.h"
#include "convert/model/megatron/bucket_inventory.h"

namespace shardkeep::megatron {

// A box of a weight, whose state lies row-major in a bucket from `offset` on.
struct PlacedBox {
  size_t weight = 0;
  Box box;
  size_t bucket = 0;
  int64_t offset = 0;

  friend auto operator<=>(const PlacedBox&, const PlacedBox&) = default;
};

struct BucketLayout {
  std::vector<BucketTensors> buckets;
  std::vector<PlacedBox> boxes;    // They cover each weight once; replicas are left out.
  std::map<size_t, DType> dtypes;  // Per weight, the dtype that it was trained in.
};

// Finds the one order of registration that fills every bucket exactly and gives, at both ends of
// every parameter on every rank, master weights that round to the model's. Throws Error
// (kUnsupported) if there is none, or more than one.
BucketLayout FindBucketLayout(const Source& source);

}  // namespace shardkeep::megatron
