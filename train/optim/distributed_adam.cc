#include "train/optim/distributed_adam.h"

#include <map>

namespace shardkeep::train {

DistributedAdam::DistributedAdam(const GradientBuckets& buckets, const AdamOptions& options,
                                 MasterWeights master, const DecayOf& decay_of, Device& device,
                                 Memory& memory)
    : buckets_(buckets),
      options_(options),
      master_(master),
      device_(device),
      scalars_(memory.Take(DType::kU8, 1, sizeof(AdamScalars))) {
  SetStepCount(0);
  const bool is_repeat = buckets.groups().redundant->rank() != 0;
  const auto norm_weight_of = [&](const Parameter& parameter, const std::string&) {
    return is_repeat || parameter.is_copy ? 0.0F : 1.0F;
  };
  for (const GradientBuckets::Bucket& bucket : buckets.buckets()) {
    const int64_t size = bucket.weight_shard.size();
    Shard& shard = shards_.emplace_back();
    shard.exp_avg = memory.Zeros(DType::kF32, 1, size);
    shard.exp_avg_sq = memory.Zeros(DType::kF32, 1, size);
    if (master != MasterWeights::kNone) {
      shard.master =
          memory.Zeros(master == MasterWeights::kStored ? DType::kF32 : DType::kI16, 1, size);
    }
    shard.decay = Tabulate(
        bucket, [&](const Parameter&, const std::string& name) { return decay_of(name); }, memory);
    shard.norm_weights = Tabulate(bucket, norm_weight_of, memory);
  }
}

// Returns the value that `value_of` gives each element of the bucket's shard. Gaps and padding hold
// zeros, so their value does not matter, and they join the segment before them.
DistributedAdam::SegmentTable DistributedAdam::Tabulate(const GradientBuckets::Bucket& bucket,
                                                        const ValueOf& value_of, Memory& memory) {
  std::map<int64_t, float> from = {{0, 0}};
  for (const auto& [parameter, elements, offset] : bucket.fragments) {
    // The weights that are fused into one parameter may be in different decay groups.
    for (const Sharding::Tensor& tensor :
         FlatRange(parameter->sharding, elements.begin, elements.end).tensors) {
      for (const Sharding::Part& part : tensor.parts) {
        from[offset + part.origin[0]] = value_of(*parameter, tensor.name);
      }
    }
  }
  std::vector<int64_t> ends;
  std::vector<float> values;
  for (const auto& [begin, value] : from) {
    if (begin > 0 && value == values.back()) continue;
    if (begin > 0) ends.push_back(begin);
    values.push_back(value);
  }
  ends.push_back(bucket.weight_shard.size());
  return {memory.Upload(DType::kI64, ends), memory.Upload(DType::kF32, values)};
}

void DistributedAdam::AddSquares(const Matrix& squares) {
  for (size_t i = 0; i < shards_.size(); ++i) {
    device_.ops().AddSquares(buckets_.buckets()[i].grad_shard, shards_[i].norm_weights.view(),
                             squares);
  }
}

void DistributedAdam::Step(float lr, const Matrix& squares, const Matrix& divisor) {
  Ops& ops = device_.ops();
  auto* const scalars = static_cast<AdamScalars*>(scalars_.data);
  ops.PrepareAdam(options_, squares, divisor, scalars);
  buckets_.gathers().Update([&](size_t i) {
    const GradientBuckets::Bucket& bucket = buckets_.buckets()[i];
    const Shard& shard = shards_[i];
    ops.Adam(options_, lr, scalars,
             {.weights = bucket.weight_shard,
              .grads = bucket.grad_shard,
              .exp_avg = shard.exp_avg,
              .exp_avg_sq = shard.exp_avg_sq,
              .master = shard.master,
              .weight_decay = shard.decay.view()});
  });
}

void DistributedAdam::SetStepCount(int64_t count) {
  const AdamScalars scalars{.step = count};
  device_.Upload(&scalars, scalars_);
}

int64_t DistributedAdam::ReadStepCount() const {
  AdamScalars scalars;
  device_.WaitFor(device_.Download(scalars_, &scalars));
  return scalars.step;
}

void DistributedAdam::DescribeMoments(StateDict& state) const {
  buckets_.DescribeShards(
      kExpAvgPrefix, [&](size_t i) -> Matrix { return shards_[i].exp_avg; }, device_.memory(),
      state);
  buckets_.DescribeShards(
      kExpAvgSqPrefix, [&](size_t i) -> Matrix { return shards_[i].exp_avg_sq; }, device_.memory(),
      state);
}

void DistributedAdam::DescribeMasters(StateDict& state) const {
  if (master_ == MasterWeights::kNone) return;
  buckets_.DescribeShards(
      master_ == MasterWeights::kStored ? kMasterPrefix : kRemainderPrefix,
      [&](size_t i) -> Matrix { return shards_[i].master; }, device_.memory(), state);
}

int64_t DistributedAdam::state_bytes() const {
  int64_t bytes = 0;
  for (const Shard& shard : shards_) {
    bytes += shard.exp_avg.size_bytes() + shard.exp_avg_sq.size_bytes() + shard.master.size_bytes();
  }
  return bytes;
}

}  // namespace shardkeep::train
