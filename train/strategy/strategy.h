#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "ckpt/context.h"
#include "train/optim/distributed_adam.h"
#include "train/optim/gradient_buckets.h"
#include "train/strategy/callback.h"
#include "train/strategy/model.h"
#include "train/strategy/topology.h"

namespace shardkeep::train {

struct StrategyOptions {
  Parallelism parallelism;
  ModelOptions model;
  BucketOptions buckets;
  int distributed_size =
      0;  // Of the dp · cp ranks, those that share one copy of the state; 0 is all.
};

// Sums over all ranks, as they lie on the device.
struct Totals {
  double loss = 0;
  double labels = 0;
  double grad_squares = 0;

  double mean_loss() const { return labels > 0 ? loss / labels : 0; }
};

// One rank's share of a parallel model, and the way that batches pass through it. Its constructor,
// Run and the two ways to finish are collective. After an exception it is good only to destroy.
class Strategy {
 public:
  // `architecture` and `device` are borrowed.
  Strategy(const Architecture& architecture, const StrategyOptions& options, Device& device,
           const Context& context);

  void AddCallback(Callback& callback) { callbacks_.push_back(&callback); }

  // Calls a hook of every callback.
  template <typename... Parameters, typename... Arguments>
  void Notify(void (Callback::*hook)(Parameters...), const Arguments&... arguments) {
    for (Callback* callback : callbacks_) (callback->*hook)(arguments...);
  }

  // Starts new totals, and new gradients if the pass has a backward half.
  void Begin(const Pass& pass);

  // Every rank has equally many micro-batches. With a backward half, call it once for each Begin:
  // it leaves the gradients of the summed loss reduced in the buckets' shards.
  void Run(std::span<const MicroBatch> micro_batches);

  // Both sum the totals over the ranks. The second also updates the weights.
  void Finish();
  void FinishWithUpdate(DistributedAdam& optimizer, float lr);

  // Collective. Returns the totals of a forward and a backward pass, without dropout or hooks. It
  // changes only the gradients, and makes the host wait for the device.
  Totals Try(const MicroBatch& batch, DistributedAdam& optimizer);

  // A Totals, on the device.
  const Matrix& totals() const { return totals_; }
  // Makes the host wait for the device.
  Totals ReadTotals();

  const Topology& topology() const { return topology_; }
  const Model& model() const { return *model_; }
  const GradientBuckets& buckets() const { return buckets_; }
  Memory& memory() { return memory_; }
  int64_t memory_bytes() const { return memory_.size_bytes(); }

 private:
  struct InFlight;

  const std::vector<Action>& PlanFor(int micro_batches);
  Buffer Compute(const Unit& unit, Buffer input, InFlight& in_flight);

  Device& device_;
  Memory memory_;  // Before the topology, whose collectives may still be using it.
  Topology topology_;
  std::unique_ptr<Model> model_;
  GradientBuckets buckets_;
  Buffer totals_;
  Pass pass_;
  std::vector<Callback*> callbacks_;
  std::map<std::pair<int, bool>, std::vector<Action>> plans_;
};

}  // namespace shardkeep::train
