// A PeerChannel over MPI. It is compiled only when Shardkeep is built with MPI.
#pragma once

#include <memory>

#include <mpi.h>

#include "ckpt/dist/peer_channel.h"

namespace shardkeep {

// Returns a channel that takes ownership of `ranks`. It keeps a reference to `owner`, which keeps
// MPI running.
std::unique_ptr<PeerChannel> MakeMpiChannel(MPI_Comm ranks, std::shared_ptr<void> owner);

}  // namespace shardkeep
