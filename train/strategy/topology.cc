#include "train/strategy/topology.h"

namespace shardkeep::train {

Topology::Topology(const Parallelism& sizes, Device& device, const Context& context)
    : sizes_(sizes),
      device_(device),
      communicator_(context.communicator != nullptr ? *context.communicator : SingleProcess()),
      timeout_(context.timeout),
      layout_({.tp = sizes.tp, .dp = sizes.dp, .pp = sizes.pp}, communicator_.size()),
      world_rank_(communicator_.rank()),
      world_(&Subgroup(Axis::kTp | Axis::kDp | Axis::kPp, 0)),
      tensor_(&Subgroup(Axis::kTp, 0)),
      pipeline_(&Subgroup(Axis::kPp, 0)) {}

Collectives& Topology::Subgroup(Axis axis, int color) {
  const int size = layout_.size(axis);
  const std::unique_ptr<Communicator> ranks =
      size == 1 ? SingleProcess().Duplicate(timeout_)
                : communicator_.Split(layout_.GroupIndex(axis, world_rank_) * size + color,
                                      world_rank_, timeout_);
  return *groups_.emplace_back(device_.Connect(*ranks, timeout_));
}

}  // namespace shardkeep::train
