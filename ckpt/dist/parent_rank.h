// Whether a launcher started this process, or a program that is itself the rank did.
#pragma once

#include <optional>
#include <string>

#include "ckpt/dist/launcher.h"

namespace shardkeep {

struct ParentRank {
  std::string name;  // The program's name and process id, for messages.
  bool has_mpi = false;
};

// Returns an ancestor of this process that was started as the same rank of the same job, and has
// loaded Python, PyTorch, Gloo or MPI, as a shell or a profiler has not. One with MPI is preferred.
// Returns nothing as well if /proc does not tell.
std::optional<ParentRank> FindParentRank(const Launch& launch);

}  // namespace shardkeep
