// Connects the ranks that mpirun, srun or torchrun has started.
#pragma once

#include <chrono>
#include <memory>

#include "ckpt/dist/communicator.h"

namespace shardkeep {

inline constexpr Timeout kDefaultJoinTimeout = std::chrono::minutes(30);
// The time-out for a process whose parent is itself a rank, such as a training script. It is short,
// because such a parent often starts a command on one rank only.
inline constexpr Timeout kChildJoinTimeout = std::chrono::seconds(30);

// Returns kChildJoinTimeout if a program that is itself a rank has started this process, and
// kDefaultJoinTimeout otherwise. Throws as JoinWorld does if the launcher's variables are
// incomplete.
Timeout DefaultJoinTimeout();

// Returns a communicator of all ranks of the job, if a launcher started several. All ranks must
// call this together. It uses MPI under mpirun and under srun with PMIx, and Gloo under torchrun
// and any other srun. For one process it starts neither and returns null, which a Context takes as
// one process. A rank's child process inherits the launcher's variables, and sets SHARDKEEP_ALONE=1
// to stay out of the job.
//
// Throws Error (kInvalidArgument) if the launcher's variables are incomplete, or in the child of an
// MPI rank. Throws kUnsupported if this build cannot connect the ranks, since each process would
// take itself for the whole job. Throws kTimeout if a rank does not join within `timeout`. MPI's
// own start cannot time out, so its launcher has to end it.
std::unique_ptr<Communicator> JoinWorld(Timeout timeout);
std::unique_ptr<Communicator> JoinWorld();  // Calls JoinWorld(DefaultJoinTimeout()).

}  // namespace shardkeep
