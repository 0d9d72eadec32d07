// T5's positions: a learned term of each attention score, by head and by a bucket of distances.
#pragma once

#include <cstdint>

#include "train/model/layer_environment.h"

namespace shardkeep::train {

// `distance` is the key's position less the query's. Near distances have a bucket each, and far
// ones share ever wider buckets. Unless `causal`, later keys have the second half of the buckets.
int64_t RelativeBucket(int64_t distance, bool causal, int64_t buckets, int64_t max_distance);

class RelativeBias {
 public:
  RelativeBias(LayerEnvironment& env, const StackSpec& stack);

  // As Attention::bias, for this rank's heads.
  Buffer Forward() const;
  // Adds to the table's gradient.
  void Backward(const Matrix& bias_grad) const;

 private:
  const LayerEnvironment& env_;
  Parameter& table_;
  // [buckets, distances], with a one in each column: in F32, and in the dtype of the weights.
  Buffer wide_choices_;
  Buffer choices_;
};

}  // namespace shardkeep::train
