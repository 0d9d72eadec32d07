// Verifies a single checkpoint, for CheckPath.
#pragma once

#include <string>

#include "convert/check.h"

namespace shardkeep {

// Checks the one checkpoint that OpenSource finds at `path`, and nothing beside it. Damage is
// returned in the outcome, even if it keeps the checkpoint from opening. Other failures are thrown.
// All ranks must call this together.
CheckOutcome CheckOneCheckpoint(const std::string& path, const CheckOptions& options,
                                const Context& context);

}  // namespace shardkeep
