// Present when Shardkeep is built with MPI.
#pragma once

#include <memory>

#include <mpi.h>

#include "ckpt/dist/communicator.h"

namespace shardkeep {

// Collective. Works on a duplicate of `ranks`, so it cannot mix with the caller's own messages. MPI
// is called only from the thread that uses the communicator; Duplicate and OpenChannel, which are
// for a second thread, need MPI_THREAD_MULTIPLE. Destroy it, and its channels, before MPI_Finalize.
std::unique_ptr<Communicator> MakeMpiCommunicator(MPI_Comm ranks);

// Collective. Starts MPI, and ends it when this and all that was split, duplicated or opened from
// it are destroyed, in any order; the last belongs on the thread that called this. After a time-out
// on any communicator MPI is not ended, which makes the launcher end the job when this process
// exits.
std::unique_ptr<Communicator> StartMpiWorld();

}  // namespace shardkeep
