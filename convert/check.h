// Verifies all that is at a path, in any format.
#pragma once

#include <string>
#include <vector>

#include "convert/check_outcome.h"

namespace shardkeep {

struct CheckReport {
  // The path that was given. For a run it is that of the newest step, unless all were checked.
  std::string path;
  // The checkpoint at `path` comes first, if there is one, and the others in its directory follow.
  std::vector<CheckOutcome> outcomes;
  std::vector<NotChecked> passed_over;  // Files and directories that have no outcome.

  bool ok() const;
  // Returns the outcome for `path` itself, or null if that is only a directory of checkpoints.
  const CheckOutcome* own() const;
  // Returns all that was left unchecked: what was passed over, and what each outcome names.
  std::vector<NotChecked> AllNotChecked() const;
};

// Collective. Checks the checkpoint at `path` and every other one in its directory, at any depth.
// A run is checked at the newest step whose save has finished. Damage is reported, also if it keeps
// a checkpoint from opening. A file that Shardkeep cannot read is passed over if it only lies in
// the directory. Any other failure is thrown, after the remaining checkpoints have been checked.
CheckReport CheckPath(const std::string& path, const CheckOptions& options, const Context& context);

// What was checked, as a phrase.
const char* DescribeDepth(VerifyDepth depth);

}  // namespace shardkeep
