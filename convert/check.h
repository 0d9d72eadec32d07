// Verifying what is at a path, in any format.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckpt/finite.h"
#include "ckpt/verify.h"

namespace shardkeep {

struct CheckOptions {
  bool quick = false;   // As in VerifyOptions.
  bool finite = false;  // Also look for NaN and inf, if there is no damage.
};

struct CheckOutcome {
  std::string path;
  SourcePtr source;  // Null if it was too damaged to open.
  VerifyReport report;
  std::optional<std::vector<NonFinite>> non_finite;  // If they were looked for.

  bool ok() const { return report.ok() && (!non_finite || non_finite->empty()); }
};

// Collective. Damage is reported, also if it keeps the checkpoint from opening. Other failures are
// thrown.
CheckOutcome CheckPath(const std::string& path, const CheckOptions& options,
                       const Context& context);

// What was checked, as a phrase.
const char* DescribeDepth(VerifyDepth depth);

}  // namespace shardkeep
