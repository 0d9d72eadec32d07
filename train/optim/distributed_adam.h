// The trainer's optimizer.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ckpt/model/state_dict.h"
#include "train/device/memory.h"
#include "train/optim/gradient_buckets.h"
#include "train/state/model_schema.h"

namespace shardkeep::train {

// Adam and AdamW with sharded optimizer state. Each rank updates its shard of each bucket, and the
// ranks then gather the new weights. Clipping and skipping are decided on the device, so the host
// need not wait within a step.
class DistributedAdam {
 public:
  using DecayOf = std::function<float(const std::string& name)>;

  // Allocates the optimizer state for `buckets`. `decay_of` gives a weight's decay by its name. The
  // moments start at zero, and master weights have no valid value until the state is loaded.
  DistributedAdam(const GradientBuckets& buckets, const AdamOptions& options, MasterWeights master,
                  const DecayOf& decay_of, Device& device, Memory& memory);

  // Adds this rank's share of the reduced gradients' sum of squares to the F64 scalar `squares`.
  // Over all ranks, each weight counts once.
  void AddSquares(const Matrix& squares);

  // Updates this rank's shards of the weights, and hands them to the buckets' WeightGathers.
  // `squares` is the sum over all ranks of what AddSquares gave, and the gradients are divided by
  // the F64 scalar `divisor`.
  void Step(float lr, const Matrix& squares, const Matrix& divisor);

  // Returns the AdamScalars of the last step, as bytes on the device.
  const Matrix& scalars() const { return scalars_; }
  void SetStepCount(int64_t count);
  int64_t ReadStepCount() const;  // This call makes the host wait for the device.

  // These add this rank's shards of the moments, or of the master weights or remainders, to
  // `state`. They copy nothing.
  void DescribeMoments(StateDict& state) const;
  void DescribeMasters(StateDict& state) const;

  int64_t state_bytes() const;

 private:
  struct SegmentTable {
    Buffer ends;
    Buffer values;

    Segments view() const { return {ends, values}; }
  };

  struct Shard {
    Buffer exp_avg;
    Buffer exp_avg_sq;
    Buffer master;
    SegmentTable decay;
    SegmentTable norm_weights;
  };

  using ValueOf = std::function<float(const Parameter& parameter, const std::string& name)>;
  static SegmentTable Tabulate(const GradientBuckets::Bucket& bucket, const ValueOf& value_of,
                               Memory& memory);

  const GradientBuckets& buckets_;
  AdamOptions options_;
  MasterWeights master_;
  Device& device_;
  Buffer scalars_;
  std::vector<Shard> shards_;
};

}  // namespace shardkeep::train
