#include "train/optim/weight_gathers.h"

#include <algorithm>
#include <utility>

namespace shardkeep::train {

WeightGathers::WeightGathers(std::vector<Bucket> buckets, std::span<Parameter* const> parameters,
                             GatherTiming timing, Collectives& ranks)
    : buckets_(std::move(buckets)),
      timing_(timing),
      ranks_(ranks),
      order_(buckets_.size()),
      tickets_(buckets_.size()),
      started_(buckets_.size()),
      awaited_(buckets_.size()) {
  std::map<const Parameter*, size_t> uses;
  for (size_t i = 0; i < parameters.size(); ++i) {
    uses[parameters[i]] = i;
    needed_[parameters[i]] = 0;
  }
  std::vector<std::pair<size_t, size_t>> first_uses;  // Each has a first use and a bucket's index.
  for (size_t i = 0; i < buckets_.size(); ++i) {
    size_t first = parameters.size();
    for (const Parameter* parameter : buckets_[i].parameters)
      first = std::min(first, uses.at(parameter));
    first_uses.emplace_back(first, i);
  }
  std::ranges::sort(first_uses);
  for (size_t place = 0; place < order_.size(); ++place) {
    order_[place] = first_uses[place].second;
    for (const Parameter* parameter : buckets_[order_[place]].parameters)
      needed_[parameter] = place + 1;
  }
}

void WeightGathers::Update(const std::function<void(size_t)>& update_shard) {
  AwaitAll();
  started_ = awaited_ = 0;
  for (size_t place = 0; place < order_.size(); ++place) {
    update_shard(order_[place]);
    if (place == 0 || timing_ != GatherTiming::kOneAhead) StartFirst(place + 1);
  }
  if (timing_ == GatherTiming::kWithinUpdate) AwaitAll();
}

void WeightGathers::Await(std::span<Parameter* const> parameters) {
  if (awaited_ == order_.size()) return;
  size_t count = 0;
  for (const Parameter* parameter : parameters) count = std::max(count, needed_.at(parameter));
  AwaitFirst(count);
}

void WeightGathers::StartFirst(size_t count) {
  for (; started_ < count; ++started_) {
    const Bucket& bucket = buckets_[order_[started_]];
    tickets_[started_] = ranks_.AllGather(bucket.shard, bucket.weights);
  }
}

void WeightGathers::AwaitFirst(size_t count) {
  if (count <= awaited_) return;
  StartFirst(std::min(count + 1, order_.size()));
  ranks_.Await(tickets_[count - 1]);
  awaited_ = count;
}

}  // namespace shardkeep::train
