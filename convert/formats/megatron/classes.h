// The Python classes that an export names, because Megatron needs them to resume.
#pragma once

#include <set>
#include <string>

#include "ckpt/model/value.h"

namespace shardkeep::megatron {

// For common.pt, which Megatron loads with weights_only=True and an allowlist of its own.
std::set<std::string> CommonClasses();

// For sharded objects: those, and NumPy's arrays.
std::set<std::string> ShardedClasses();

// A rank's random state, with the key of NumPy's generator as the call that builds that array.
Value WithNumpyKeys(const Value& state);

}  // namespace shardkeep::megatron
