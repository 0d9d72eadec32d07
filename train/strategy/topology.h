// The sizes of the parallel dimensions, and the groups of ranks along each.
#pragma once

#include <memory>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/dist/mesh.h"
#include "train/device/device.h"

namespace shardkeep::train {

// The number of ranks for tensor, context, pipeline and data parallelism.
struct Parallelism {
  int tp = 1;
  int cp = 1;
  int pp = 1;
  int vpp = 1;  // The number of chunks of the model that each pipeline stage has.
  int dp = 1;
  // If true, each tensor-parallel rank has only its share of the tokens outside attention and the
  // feed-forward network.
  bool sequence_parallel = false;
};

// Holds one rank's place in the device mesh, and the collectives that connect its device to the
// others.
class Topology {
 public:
  // Connects the groups of `sizes`, which must fit the context's number of ranks. All ranks must
  // call this together.
  Topology(const Parallelism& sizes, Device& device, const Context& context);

  const Parallelism& sizes() const { return sizes_; }
  const DeviceMesh& mesh() const { return mesh_; }
  int rank(Axis axis) const { return mesh_.local_rank(axis); }

  Collectives& world() const { return *world_; }
  Collectives& tensor() const { return *tensor_; }
  Collectives& context() const { return *context_; }
  Collectives& pipeline() const { return *pipeline_; }

  // Returns collectives among those ranks of this rank's group along `axis` that give the same
  // `color`, which must be less than the group's size. The result lives as long as the topology.
  // All ranks of the job must call this together.
  Collectives& Subgroup(Axis axis, int color);

 private:
  Parallelism sizes_;
  Device& device_;
  Communicator& communicator_;
  Timeout timeout_;
  DeviceMesh mesh_;
  std::vector<std::unique_ptr<Collectives>> groups_;
  Collectives* world_;
  Collectives* tensor_;
  Collectives* context_;
  Collectives* pipeline_;
};

}  // namespace shardkeep::train
