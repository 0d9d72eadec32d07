// Collectives between ranks that train on GPUs.
#pragma once

#include <memory>

#include "ckpt/dist/communicator.h"
#include "cuda/train/network.h"
#include "train/device/collectives.h"
#include "train/device/ops.h"

namespace shardkeep::cuda {

// Returns NCCL collectives for the ranks of `group`, which borrow `network`. All ranks of the group
// must call this together.
std::unique_ptr<train::Collectives> ConnectNccl(Network& network, Communicator& group,
                                                Timeout timeout);

// Returns collectives for a group of one rank, which need no NCCL and at most copy through `ops`.
std::unique_ptr<train::Collectives> ConnectAlone(train::Ops& ops);

}  // namespace shardkeep::cuda
