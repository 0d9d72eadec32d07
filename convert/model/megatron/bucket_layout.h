// Works out which parameter lies where in the buckets of Megatron's distributed optimizer, which
// are stored without names.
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
  std::vector<PlacedBox> boxes;  // The boxes cover each weight once. Replicas are left out.
  // The dtype that each weight was trained in, by the weight's index.
  std::map<size_t, DType> dtypes;
};

// Returns where each parameter of `source` lies in the buckets. It looks for the one order of
// parameters that fills every bucket exactly, and in which the master weights at both ends of every
// parameter, on every rank, round to the model's weights. Throws Error (kUnsupported) if there is
// no such order, or more than one.
BucketLayout FindBucketLayout(const Source& source);

}  // namespace shardkeep::megatron
