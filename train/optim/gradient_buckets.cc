#include "train/optim/gradient_buckets.h"

#include <algorithm>
#include <ranges>
#include <string>
#include <utility>

#include "train/optim/bucket_layout.h"

namespace shardkeep::train {
namespace {

Matrix PartOf(const Matrix& vector, Range range) {
  return vector.Columns(range.begin, range.size());
}

Matrix Shaped(const Matrix& vector, const Dims& shape) {
  return Matrix::Dense(vector.data, vector.dtype, shape.size() == 1 ? 1 : shape.front(),
                       shape.back());
}

GatherTiming TimingOf(const BucketOptions& options, const DataParallelGroups& groups,
                      Device& device) {
  // On the CPU an all-gather would take the cores that the forward pass needs.
  if (!options.overlap || device.memory() == nullptr) return GatherTiming::kWithinUpdate;
  return groups.interleaves_with_others ? GatherTiming::kOneAhead : GatherTiming::kAllAhead;
}

}  // namespace

GradientBuckets::GradientBuckets(std::span<Parameter* const> parameters,
                                 const BucketOptions& options, const DataParallelGroups& groups,
                                 Device& device, Memory& memory)
    : groups_(groups), device_(device) {
  // Parameters are laid out in the order of the backward pass, so that the bucket that fills last
  // is the short one.
  for (Parameter* parameter : std::views::reverse(parameters)) {
    const DType dtype =
        parameter->fp32_grad || options.all_fp32_grads ? DType::kF32 : options.dtype;
    auto pool = std::ranges::find_if(pools_, [&](const Pool& candidate) {
      return candidate.grad_dtype == dtype && candidate.partial_over == parameter->partial_over;
    });
    if (pool == pools_.end()) pool = pools_.insert(pool, {dtype, parameter->partial_over});
    pool->parameters.push_back(parameter);
  }
  std::vector<WeightGathers::Bucket> gathered;
  for (Pool& pool : pools_) Place(pool, options, memory, gathered);
  gathers_ = std::make_unique<WeightGathers>(
      std::move(gathered), parameters, TimingOf(options, groups, device), *groups.distributed);

  // Groups may overlap, and their ranks meet the pools in different orders. Sorting the pools by
  // name gives all ranks one order.
  for (const Pool& pool : pools_) {
    if (pool.partial_over == nullptr) continue;
    const auto name_of = [](const Parameter* each) { return each->sharding.tensors.front().name; };
    partial_pools_[name_of(std::ranges::min(pool.parameters, {}, name_of))] = &pool;
  }
}

void GradientBuckets::Place(Pool& pool, const BucketOptions& options, Memory& memory,
                            std::vector<WeightGathers::Bucket>& gathered) {
  const Collectives& ranks = *groups_.distributed;
  std::vector<int64_t> sizes;
  sizes.reserve(pool.parameters.size());
  for (const Parameter* parameter : pool.parameters) sizes.push_back(parameter->sharding.size());
  const BucketLayout layout =
      LayOutBuckets(sizes, ByteCount(pool.grad_dtype, 1), options.bucket_bytes, ranks.size());
  pool.weights = memory.Zeros(options.dtype, 1, layout.buckets.back().end);
  if (options.with_grads) pool.grads = memory.Zeros(pool.grad_dtype, 1, pool.weights.columns);

  for (size_t i = 0; i < sizes.size(); ++i) {
    Parameter& parameter = *pool.parameters[i];
    const Dims& shape = parameter.sharding.local_shape;
    parameter.weight = Shaped(PartOf(pool.weights, layout.parameters[i]), shape);
    parameter.grad = Shaped(PartOf(pool.grads, layout.parameters[i]), shape);
  }

  const bool may_start_early = options.overlap && pool.partial_over == nullptr;
  size_t first = 0;  // The index of the first parameter that reaches into the bucket.
  for (const Range& range : layout.buckets) {
    const Range shard = ShardOf(range, ranks.size(), ranks.rank());
    Bucket bucket{PartOf(pool.weights, range), PartOf(pool.grads, range),
                  PartOf(pool.weights, shard), PartOf(pool.grads, shard)};
    Reduction reduction;
    gathered.push_back({bucket.weight_shard, bucket.weights});
    while (first < sizes.size() && layout.parameters[first].end <= range.begin) ++first;
    for (size_t i = first; i < sizes.size() && layout.parameters[i].begin < range.end; ++i) {
      ++reduction.parameters;
      gathered.back().parameters.push_back(pool.parameters[i]);
      if (may_start_early) early_buckets_[pool.parameters[i]].push_back(buckets_.size());
      const int64_t start = layout.parameters[i].begin;
      const Range mine = Intersect(layout.parameters[i], shard);
      if (mine.empty()) continue;
      bucket.fragments.push_back(
          {pool.parameters[i], {mine.begin - start, mine.end - start}, mine.begin - shard.begin});
    }
    buckets_.push_back(std::move(bucket));
    reductions_.push_back(reduction);
  }
}

int64_t GradientBuckets::weight_bytes() const {
  int64_t bytes = 0;
  for (const Pool& pool : pools_) bytes += pool.weights.size_bytes();
  return bytes;
}

int64_t GradientBuckets::grad_bytes() const {
  int64_t bytes = 0;
  for (const Pool& pool : pools_) bytes += pool.grads.size_bytes();
  return bytes;
}

void GradientBuckets::ZeroGrads() {
  for (const Pool& pool : pools_) device_.ops().Zero(pool.grads);
  for (Reduction& reduction : reductions_) {
    reduction = {.parameters = reduction.parameters, .awaited = reduction.parameters};
  }
}

void GradientBuckets::MarkDone(const Parameter& parameter) {
  const auto found = early_buckets_.find(&parameter);
  if (found == early_buckets_.end()) return;
  for (const size_t bucket : found->second) {
    if (--reductions_[bucket].awaited == 0) StartReduction(bucket);
  }
}

void GradientBuckets::StartReduction(size_t bucket) {
  reductions_[bucket].is_started = true;
  reductions_[bucket].ticket =
      groups_.distributed->ReduceScatter(buckets_[bucket].grads, buckets_[bucket].grad_shard);
}

void GradientBuckets::FinishReduction() {
  for (const auto& [name, pool] : partial_pools_) {
    pool->partial_over->Await(pool->partial_over->AllReduce(pool->grads));
  }
  for (size_t i = 0; i < buckets_.size(); ++i) {
    if (!reductions_[i].is_started) StartReduction(i);
  }
  Collectives::Ticket last = 0;
  for (size_t i = 0; i < buckets_.size(); ++i) {
    groups_.distributed->Await(reductions_[i].ticket);
    last = groups_.redundant->AllReduce(buckets_[i].grad_shard);
  }
  groups_.redundant->Await(last);
}

void GradientBuckets::DescribeWeights(std::string_view prefix, StateDict& state) const {
  gathers_->AwaitAll();
  for (const Pool& pool : pools_) {
    for (const Parameter* parameter : pool.parameters) {
      state.Add(Prefixed(parameter->sharding, std::string(prefix)), parameter->weight.dtype,
                parameter->weight.data, {.device = device_.memory()});
    }
  }
}

void GradientBuckets::DescribeShards(std::string_view prefix,
                                     const std::function<Matrix(size_t)>& shard_of,
                                     const std::shared_ptr<DeviceMemory>& device,
                                     StateDict& state) const {
  for (size_t i = 0; i < buckets_.size(); ++i) {
    const Matrix shard = shard_of(i);
    for (const auto& [parameter, elements, offset] : buckets_[i].fragments) {
      state.Add(Prefixed(FlatRange(parameter->sharding, elements.begin, elements.end),
                         std::string(prefix)),
                shard.dtype, shard.Columns(offset, elements.size()).data, {.device = device});
    }
  }
}

}  // namespace shardkeep::train
