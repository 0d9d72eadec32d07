// What a check of a checkpoint is asked to do, and what it finds.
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
  std::string name;    // The tensor's or object's name. It is empty for a whole file.
  std::string reason;  // A clause.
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

}  // namespace shardkeep
