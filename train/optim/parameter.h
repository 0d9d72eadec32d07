// The description of one trainable array, which a model gives to the strategy and the optimizer.
#pragma once

#include "ckpt/model/sharding.h"
#include "train/device/collectives.h"
#include "train/device/matrix.h"

namespace shardkeep::train {

// One rank's array of weights, as a model declares it. The strategy and the optimizer know nothing
// else about a model's weights.
struct Parameter {
  // Where this vector or matrix lies in the whole weights, under the names of the ModelSchema.
  // Weights with different names may be fused along the first dimension only.
  Sharding sharding;
  // If true, the gradient is kept in FP32, even beside BF16 weights.
  bool fp32_grad = false;
  // If this is set, each rank computes only a part of the gradient, which is summed over this group
  // before the data-parallel reduction. All ranks of the group must declare the same such
  // parameters, in one order.
  Collectives* partial_over = nullptr;
  // If true, another rank of this model replica has the same weights, and counts them in the
  // gradient's norm.
  bool is_copy = false;

  // The weights and their gradient on the device. GradientBuckets allocates them and sets these
  // fields.
  Matrix weight;
  Matrix grad;
};

}  // namespace shardkeep::train
