// Finds out whether this process was started by a launcher, or by a program that is itself a rank.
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
// loaded Python, PyTorch, Gloo or MPI, which a shell or a profiler has not. An ancestor with MPI is
// preferred. Returns nothing if there is none, or if /proc does not tell.
std::optional<ParentRank> FindParentRank(const Launch& launch);

}  // namespace shardkeep
