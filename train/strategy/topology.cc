#include "train/strategy/topology.h"

namespace shardkeep::train {

Topology::Topology(const Parallelism& sizes, Device& device, const Context& context)
    : sizes_(sizes),
      device_(device),
      communicator_(context.communicator != nullptr ? *context.communicator : SingleProcess()),
      timeout_(context.timeout),
      mesh_(&communicator_, {.tp = sizes.tp, .cp = sizes.cp, .dp = sizes.dp, .pp = sizes.pp},
            timeout_),
      world_(&Subgroup(Axis::kTp | Axis::kCp | Axis::kDp | Axis::kPp, 0)),
      tensor_(&Subgroup(Axis::kTp, 0)),
      context_(&Subgroup(Axis::kCp, 0)),
      pipeline_(&Subgroup(Axis::kPp, 0)) {}

Collectives& Topology::Subgroup(Axis axis, int color) {
  const int size = mesh_.size(axis);
  const int me = communicator_.rank();
  const std::unique_ptr<Communicator> ranks =
      size == 1
          ? SingleProcess().Duplicate(timeout_)
          : communicator_.Split(mesh_.layout().GroupIndex(axis, me) * size + color, me, timeout_);
  return *groups_.emplace_back(device_.Connect(*ranks, timeout_));
}

}  // namespace shardkeep::train
