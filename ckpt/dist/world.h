#pragma once

#include <chrono>
#include <memory>

#include "ckpt/dist/communicator.h"

namespace shardkeep {

inline constexpr Timeout kDefaultJoinTimeout = std::chrono::minutes(30);
// A program that is itself a rank, such as a training script, often starts a command on one rank
// only.
inline constexpr Timeout kChildJoinTimeout = std::chrono::seconds(30);

// Returns kChildJoinTimeout if such a program has started this process, and kDefaultJoinTimeout
// otherwise. Throws as JoinWorld does for half an environment.
Timeout DefaultJoinTimeout();

// Collective. All ranks of the job if a launcher started several: through MPI under mpirun and srun
// with PMIx, and through Gloo under torchrun and any other srun. Otherwise null, which a Context
// takes as one process, and neither is started at all. A rank's child inherits the launcher's
// variables, and sets SHARDKEEP_ALONE=1 to stay out of the job.
//
// Throws Error: kInvalidArgument for half an environment or for the child of an MPI rank, and
// kUnsupported if this build cannot connect the ranks, since each copy would take itself for the
// whole job; kTimeout if a rank does not come in time. MPI's own start cannot time out, and is left
// to its launcher to end.
std::unique_ptr<Communicator> JoinWorld(Timeout timeout);
std::unique_ptr<Communicator> JoinWorld();  // With DefaultJoinTimeout().

}  // namespace shardkeep
