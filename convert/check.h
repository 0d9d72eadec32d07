// Verifies all that is at a path, in any format.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/verify.h"

namespace shardkeep {

// Something that was given, but could not be checked. It does not count as damage.
struct NotChecked {
  std::string file;
  std::string name;  // The tensor's or object's name. It is empty for a whole file.
  std::string reason;
  bool is_whole_message = false;
};

// What was found in one checkpoint.
struct CheckOutcome {
  std::string path;
  std::optional<Contents> contents;  // Empty if it was too damaged to open.
  VerifyReport report;
  std::optional<std::vector<NonFinite>> non_finite;  // If they were looked for.
  // If not empty, a clause that says why some or all bytes had no checksum to be compared with.
  std::string without_checksums;
  std::vector<NotChecked> not_checked;

  bool ok() const { return report.ok() && (!non_finite || non_finite->empty()); }
};

struct CheckOptions {
  bool quick = false;      // As in VerifyOptions.
  bool finite = false;     // Also look for NaN and inf, where there is no damage.
  bool all_steps = false;  // Check every finished step of a run, and not only the newest.
  // If set, this gets each outcome as soon as it is known.
  std::function<void(const CheckOutcome&)> on_outcome;
};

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
