// The all-gathers that bring the updated weights to all data-parallel ranks, during the next
// forward pass.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "train/device/collectives.h"
#include "train/optim/parameter.h"

namespace shardkeep::train {

// When the all-gathers of an update start, and when they are awaited.
enum class GatherTiming : uint8_t {
  kWithinUpdate,  // The update starts them all, and waits for them.
  kAllAhead,      // The update starts them all, and each layer waits for its own.
  // A layer waits for its own, and starts one more. This suits a forward pass with collectives of
  // its own. A GPU starts a rank's collectives in the order of their calls, whatever their groups,
  // so the first layer's would otherwise queue behind the last all-gather.
  kOneAhead,
};

// Gathers the buckets of weights in the order in which a forward pass uses them. All ranks of the
// group must make the same calls, since any of them may start an all-gather.
class WeightGathers {
 public:
  struct Bucket {
    Matrix shard;  // This rank's part of `weights`.
    Matrix weights;
    std::vector<const Parameter*> parameters;  // The parameters that reach into the bucket.
  };

  // `parameters` must be in the order of the forward pass.
  WeightGathers(std::vector<Bucket> buckets, std::span<Parameter* const> parameters,
                GatherTiming timing, Collectives& ranks);

  // Calls `update_shard` with each bucket's index, and gathers the shard that it has written. Until
  // Await or AwaitAll has covered them, the weights must be neither read nor written.
  void Update(const std::function<void(size_t)>& update_shard);

  // These make compute work that is queued from now on run after the weights of `parameters`, or
  // all weights, have arrived.
  void Await(std::span<Parameter* const> parameters);
  void AwaitAll() { AwaitFirst(order_.size()); }

 private:
  // These two apply to the first `count` buckets of `order_`.
  void StartFirst(size_t count);
  void AwaitFirst(size_t count);

  std::vector<Bucket> buckets_;
  GatherTiming timing_;
  Collectives& ranks_;
  std::vector<size_t> order_;  // The buckets' indices, in the order of their first use.
  // For each parameter, how many buckets of `order_` must have arrived before it is read.
  std::map<const Parameter*, size_t> needed_;
  std::vector<Collectives::Ticket> tickets_;  // The tickets, in the order of `order_`.
  // The numbers of all-gathers that have been started and awaited since the last update.
  size_t started_;
  size_t awaited_;
};

}  // namespace shardkeep::train
