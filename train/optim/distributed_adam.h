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

// Adam and AdamW with sharded state: each rank updates its shard of each bucket, and the ranks
// gather the new weights. The host never learns within a step whether it is clipped or skipped.
class DistributedAdam {
 public:
  using DecayOf = std::function<float(const std::string& name)>;

  // The moments start at zero. Master weights have no value until the state is loaded.
  DistributedAdam(const GradientBuckets& buckets, const AdamOptions& options, MasterWeights master,
                  const DecayOf& decay_of, Device& device, Memory& memory);

  // Adds this rank's share of the reduced gradients' sum of squares to an F64 scalar. Over all
  // ranks, each weight counts once.
  void AddSquares(const Matrix& squares);

  // `squares` is the sum of those shares, and the gradients are divided by `divisor`.
  void Step(float lr, const Matrix& squares, const Matrix& divisor);

  // The AdamScalars of the last step, as bytes.
  const Matrix& scalars() const { return scalars_; }
  void SetStepCount(int64_t count);
  int64_t ReadStepCount() const;  // Makes the host wait for the device.

  // These add the state where it lies, in the shards.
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
