#pragma once

#include "ckpt/model/sharding.h"
#include "train/device/collectives.h"
#include "train/device/matrix.h"

namespace shardkeep::train {

// One rank's array of weights, as a model declares it. This is all that the strategy and the
// optimizer know of a model's weights.
struct Parameter {
  // Of a vector or a matrix, in terms of the inventory's names. Weights with different names are
  // fused along the first dimension only.
  Sharding sharding;
  // Keep its gradient in FP32, even beside BF16 weights.
  bool fp32_grad = false;
  // If set, the gradient is only a term, to be summed over this group before the data-parallel
  // reduction. All ranks of a group declare the same such parameters, in one order.
  Collectives* partial_over = nullptr;
  // Another rank of this model replica has the same weights, and counts them in the norm.
  bool is_copy = false;

  // GradientBuckets sets these.
  Matrix weight;
  Matrix grad;
};

}  // namespace shardkeep::train
