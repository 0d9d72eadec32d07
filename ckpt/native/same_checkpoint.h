// Checks that all ranks mean the same checkpoint. Rank 0 acts for the others, so a rank that gave
// another path would otherwise silently use rank 0's.
#pragma once

#include <string>

#include "ckpt/dist/group.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// RequireSamePath and RequireSameSource are collective, and cost one small all-reduce. If the ranks
// differ, they throw Error (kInvalidArgument) on every rank.

// Compares `path` as it is written, apart from "." and redundant slashes.
void RequireSamePath(const std::string& path, const Group& group);

// Compares names, types and stored digests, so copies of one checkpoint pass. Without digests, the
// paths must be the same.
void RequireSameSource(const Source& source, const Group& group);

}  // namespace shardkeep
