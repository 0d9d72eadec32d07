// A Communicator over MPI. It is available only when Shardkeep is built with MPI.
#pragma once

#include <memory>

#include <mpi.h>

#include "ckpt/dist/communicator.h"

namespace shardkeep {

// Returns a communicator that works on a duplicate of `ranks`, so that its messages cannot mix with
// the caller's own messages. MPI is called only from the thread that uses the communicator;
// Duplicate and OpenChannel, which are for a second thread, need MPI_THREAD_MULTIPLE. Destroy it,
// and its channels, before MPI_Finalize. All ranks must call this together.
std::unique_ptr<Communicator> MakeMpiCommunicator(MPI_Comm ranks);

// Starts MPI unless the program has, and returns a communicator of all ranks. All ranks must call
// this together. If this call started MPI, MPI is finalized once this communicator and all that was
// split, duplicated or opened from it are destroyed. They may be destroyed in any order, but the
// last must be destroyed on the thread that called this. After a time-out on any communicator MPI
// is not finalized, which makes the launcher end the job when this process exits.
std::unique_ptr<Communicator> StartMpiWorld();

}  // namespace shardkeep
