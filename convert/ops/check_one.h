#pragma once

#include <string>

#include "convert/check.h"

namespace shardkeep {

// Collective. Checks the one checkpoint that OpenSource finds at `path`, and nothing beside it.
// Damage is reported, also if it keeps the checkpoint from opening. Other failures are thrown.
CheckOutcome CheckOneCheckpoint(const std::string& path, const CheckOptions& options,
                                const Context& context);

}  // namespace shardkeep
