// The Python classes that an export's pickles may name, because Megatron needs them to resume.
#pragma once

#include <set>
#include <string>

#include "ckpt/model/value.h"

namespace shardkeep::megatron {

// Returns the classes for common.pt, which Megatron loads with weights_only=True and an allowlist
// of its own.
std::set<std::string> CommonClasses();

// Returns the classes for sharded objects, which are CommonClasses() and those of NumPy's arrays.
std::set<std::string> ShardedClasses();

// Returns a rank's random `state`, with each uint32 array replaced by the call that makes NumPy
// rebuild it. NumPy's generator keeps its key in such an array.
Value WithNumpyKeys(const Value& state);

}  // namespace shardkeep::megatron
