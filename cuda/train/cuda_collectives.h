#pragma once

#include <memory>

#include "ckpt/dist/communicator.h"
#include "cuda/train/network.h"
#include "train/device/collectives.h"
#include "train/device/ops.h"

namespace shardkeep::cuda {

// Collective over `group`. It borrows the network.
std::unique_ptr<train::Collectives> ConnectNccl(Network& network, Communicator& group,
                                                Timeout timeout);

// For a group of one rank, which needs no more than a copy now and then.
std::unique_ptr<train::Collectives> ConnectAlone(train::Ops& ops);

}  // namespace shardkeep::cuda
