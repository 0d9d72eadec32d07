// Checks a Retention before a run relies on it.
#pragma once

#include "ckpt/prune.h"

namespace shardkeep {

// Throws Error (kInvalidArgument) if `retention` has a negative number, or has `keep_every` or
// `keep_best` without `keep_last`.
void CheckRetention(const Retention& retention);

}  // namespace shardkeep
