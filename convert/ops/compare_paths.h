// Compares all that is at two paths.
#pragma once

#include <cstdint>
#include <string>

#include "convert/compare.h"

namespace shardkeep {

struct PathComparison {
  // The paths that were compared. For a run, that is the path of its newest step.
  std::string a;
  std::string b;
  // A tensor or object of one of the other checkpoints is named like "optimizer.pt:state.0.step".
  DiffReport report;
  int64_t others_compared = 0;  // The further checkpoints that both directories hold.
};

// Compares the checkpoints at `a` and `b` as Compare does, and then the other checkpoints in their
// directories by their paths there, which `selection` selects too. One that only one of two
// directories holds is a difference. Throws Error (kCorrupt) if the newest finished step of a run
// is damaged. Not collective.
PathComparison ComparePaths(const std::string& a, const std::string& b, const Selection& selection,
                            const Context& context = {}, const DiffOptions& options = {},
                            const std::string& rules_path = "");

}  // namespace shardkeep
