// Compares everything that is at two paths. This is what `shardkeep diff` runs.
#pragma once

#include <cstdint>
#include <string>

#include "convert/compare.h"

namespace shardkeep {

struct PathComparison {
  // The paths that were compared. For a run, that is the path of its newest step.
  std::string a;
  std::string b;
  // The differences. An entry of one of the other checkpoints in the directories has a name like
  // "optimizer.pt:state.0.step".
  DiffReport report;
  int64_t others_compared = 0;  // The number of other checkpoints that both directories hold.
};

// Compares the checkpoints at `a` and `b` as Compare does. Then it compares the other checkpoints
// in their directories, which are paired by their relative paths. `selection` applies to those
// paths too. A checkpoint that only one of two directories holds is a difference, unless the other
// side could not be expected to have it. A spare copy of the weights, for example, is only reported
// as not compared. Throws Error (kCorrupt) if the newest finished step of a run is damaged. This
// call is not collective.
PathComparison ComparePaths(const std::string& a, const std::string& b, const Selection& selection,
                            const Context& context = {}, const DiffOptions& options = {},
                            const std::string& rules_path = "");

}  // namespace shardkeep
