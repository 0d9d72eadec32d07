#pragma once

#include <memory>

#include "ckpt/dist/communicator.h"

namespace shardkeep {

// Collective. All ranks of the job if an MPI launcher started several; otherwise null, which a
// Context takes as one process, and MPI is not started at all. A rank's child inherits the
// launcher's variables, and sets SHARDKEEP_ALONE=1 to stay out of the job. Throws Error
// (kUnsupported) under a launcher if this build has no MPI, since each copy would take itself for
// the whole job.
std::unique_ptr<Communicator> JoinWorld();

}  // namespace shardkeep
