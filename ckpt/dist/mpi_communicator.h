// Present when Shardkeep is built with MPI.
#pragma once

#include <memory>

#include <mpi.h>

#include "ckpt/dist/communicator.h"

namespace shardkeep {

// Collective. Works on a duplicate of `ranks`, so it cannot mix with the caller's own messages. MPI
// is called only from the thread that calls Shardkeep. Destroy it before MPI_Finalize.
std::unique_ptr<Communicator> MakeMpiCommunicator(MPI_Comm ranks);

// Collective. Starts MPI, and ends it when destroyed.
std::unique_ptr<Communicator> StartMpiWorld();

}  // namespace shardkeep
