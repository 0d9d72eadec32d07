// T5's relative position bias: a learned term of each attention score, which depends on the head
// and on the bucket of the distance between query and key.
#pragma once

#include <cstdint>

#include "train/model/layer_environment.h"

namespace shardkeep::train {

// Returns the bucket of `distance`, which is the key's position less the query's. Near distances
// have a bucket each, and far ones share ever wider buckets. Unless `causal` is set, later keys
// have the second half of the buckets.
int64_t RelativeBucket(int64_t distance, bool causal, int64_t buckets, int64_t max_distance);

class RelativeBias {
 public:
  RelativeBias(LayerEnvironment& env, const StackSpec& stack);

  // Returns the bias of this rank's heads, in the form that Attention::bias takes.
  Buffer Forward() const;
  // Adds to the table's gradient, given the gradient of what Forward returns.
  void Backward(const Matrix& bias_grad) const;

 private:
  const LayerEnvironment& env_;
  Parameter& table_;
  // Two one-hot matrices of [buckets, distances] that give each distance its bucket. The first is
  // in F32, and the second in the dtype of the weights.
  Buffer wide_choices_;
  Buffer choices_;
};

}  // namespace shardkeep::train
