// Verifies everything that is at a path, in any format. This is what `shardkeep verify` runs.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/verify.h"

namespace shardkeep {

// A file, a tensor or an object that could not be checked. It does not count as damage.
struct NotChecked {
  // The path of the file or the checkpoint.
  std::string file;
  std::string name;  // The name of the tensor or the object, or empty for a whole file.
  // Why it was not checked, usually as a clause such as "its save has not finished".
  std::string reason;
  // If true, `reason` is the whole message of the error that opening `file` gave. Such a message
  // names the file itself, and may have several sentences.
  bool is_whole_message = false;
};

// The result of checking one checkpoint.
struct CheckOutcome {
  std::string path;
  // What the checkpoint holds, or nothing if it was too damaged to open.
  std::optional<Contents> contents;
  // The damage that was found, and how deep the check went.
  VerifyReport report;
  // The tensors that hold NaN or inf, or nothing if there was no search for them.
  std::optional<std::vector<NonFinite>> non_finite;
  // A clause that says why some or all bytes had no checksum to be compared with, or empty.
  std::string without_checksums;
  // The parts of this checkpoint that were left unchecked.
  std::vector<NotChecked> not_checked;

  // Returns true if no damage, NaN or inf was found.
  bool ok() const { return report.ok() && (!non_finite || non_finite->empty()); }
};

// Returns a phrase that says what a check of this `depth` covers, such as "structure only".
const char* DescribeDepth(VerifyDepth depth);

// The results for all checkpoints at a path.
struct CheckReport {
  // The path that was given. For a run it is the path of the newest step, unless all were checked.
  std::string path;
  // The checkpoint at `path` comes first, if there is one, and the others in its directory follow.
  std::vector<CheckOutcome> outcomes;
  std::vector<NotChecked> passed_over;  // Files and directories that have no outcome.

  // Returns true if every outcome is ok.
  bool ok() const;
  // Returns the outcome for `path` itself, or null if that is only a directory of checkpoints.
  const CheckOutcome* own() const;
  // Returns everything that was left unchecked: `passed_over`, each outcome's `not_checked`, and an
  // entry for each checkpoint that lacks checksums or is only a part.
  std::vector<NotChecked> AllNotChecked() const;
};

struct CheckOptions {
  // If true, only manifests, sizes and indexes are checked, as with `VerifyOptions::quick`.
  bool quick = false;
  bool finite = false;  // If true, undamaged checkpoints are also searched for NaN and inf.
  // If true, every finished step of a run is checked, and not only the newest.
  bool all_steps = false;
  // If set, this function is called with each outcome as soon as that is known.
  std::function<void(const CheckOutcome&)> on_outcome;
};

// Checks the checkpoint at `path` and every other one in its directory, at any depth. By default, a
// run is checked at the newest step whose save has finished. All ranks must call this together.
//
// Damage is returned in the report, even if it keeps a checkpoint from opening. A file that
// Shardkeep cannot read is passed over, unless it is `path` itself or there is nothing else to
// check. Any other failure is thrown as an Error. That happens at once for the checkpoint at
// `path`, a timeout or a cancellation, and otherwise after the remaining checkpoints have been
// checked.
CheckReport CheckPath(const std::string& path, const CheckOptions& options, const Context& context);

}  // namespace shardkeep
