// Runs micro-batches through a model under tensor, context, pipeline and data parallelism.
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
  // The number of the dp · cp ranks that one copy of the optimizer state is sharded over, or 0 for
  // all of them.
  int distributed_size = 0;
};

// The sums of one step over all ranks, in the layout that they have on the device.
struct Totals {
  double loss = 0;
  double labels = 0;
  double grad_squares = 0;

  double mean_loss() const { return labels > 0 ? loss / labels : 0; }
};

// Owns one rank's share of a parallel model, and passes batches through it. All ranks must call the
// constructor, Run, Finish and FinishWithUpdate together. After an exception, it may only be
// destroyed.
class Strategy {
 public:
  // The strategy borrows `architecture` and `device`.
  Strategy(const Architecture& architecture, const StrategyOptions& options, Device& device,
           const Context& context);

  void AddCallback(Callback& callback) { callbacks_.push_back(&callback); }

  // Calls `hook` on every callback, with the given `arguments`.
  template <typename... Parameters, typename... Arguments>
  void Notify(void (Callback::*hook)(Parameters...), const Arguments&... arguments) {
    for (Callback* callback : callbacks_) (callback->*hook)(arguments...);
  }

  // Starts a pass. It zeroes the totals, and the gradients too if `pass.with_backward` is set.
  void Begin(const Pass& pass);

  // Runs `micro_batches`, of which every rank must have equally many. If the pass has a backward
  // half, call this only once for each Begin, since it leaves the gradients of the summed loss
  // reduced in the buckets' shards.
  void Run(std::span<const MicroBatch> micro_batches);

  // Both end a pass by summing the totals over the ranks. FinishWithUpdate also has `optimizer`
  // update the weights.
  void Finish();
  void FinishWithUpdate(DistributedAdam& optimizer, float lr);

  // Returns the totals of a forward and a backward pass over `batch`, without dropout or hooks. It
  // overwrites the gradients and the totals, leaves the weights alone, and makes the host wait for
  // the device. All ranks must call this together.
  Totals Try(const MicroBatch& batch, DistributedAdam& optimizer);

  // Returns the device's copy of the Totals, as a vector of F64.
  const Matrix& totals() const { return totals_; }
  // Downloads and returns the totals. This call makes the host wait for the device.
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
  // `memory_` is declared before the topology, whose collectives may use it until they are
  // destroyed.
  Memory memory_;
  Topology topology_;
  std::unique_ptr<Model> model_;
  GradientBuckets buckets_;
  Buffer totals_;
  Pass pass_;
  std::vector<Callback*> callbacks_;
  std::map<std::pair<int, bool>, std::vector<Action>> plans_;
};

}  // namespace shardkeep::train
