#pragma once

#include <memory>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/dist/mesh.h"
#include "train/device/device.h"

namespace shardkeep::train {

struct Parallelism {
  int tp = 1;
  int cp = 1;
  int pp = 1;
  int vpp = 1;  // The chunks of the model that each stage has.
  int dp = 1;
  // Outside attention and the feed-forward network, each tensor-parallel rank has only its share of
  // the tokens.
  bool sequence_parallel = false;
};

// One rank's place in the mesh, and its device's links to the others.
class Topology {
 public:
  // Collective. The sizes fit the context's ranks.
  Topology(const Parallelism& sizes, Device& device, const Context& context);

  const Parallelism& sizes() const { return sizes_; }
  const DeviceMesh& mesh() const { return mesh_; }
  int rank(Axis axis) const { return mesh_.local_rank(axis); }

  Collectives& world() const { return *world_; }
  Collectives& tensor() const { return *tensor_; }
  Collectives& context() const { return *context_; }
  Collectives& pipeline() const { return *pipeline_; }

  // Collective over all ranks. Of this rank's group along `axis`, those that give the same `color`,
  // which is less than the group's size. Lives as long as the topology.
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
