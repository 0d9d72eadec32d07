// Present when Shardkeep is built with MPI.
#pragma once

#include <memory>

#include <mpi.h>

#include "ckpt/dist/peer_channel.h"

namespace shardkeep {

// Takes over `ranks`, and holds on to `owner`, which keeps MPI running.
std::unique_ptr<PeerChannel> MakeMpiChannel(MPI_Comm ranks, std::shared_ptr<void> owner);

}  // namespace shardkeep
