// The versions that torch's modules note on their state_dict(). load_state_dict() takes a module
// that has none for its oldest version, and may then change the values that it is given.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "ckpt/model/value.h"

namespace shardkeep {

class PyNode;

// By each module's name within one state dict.
using ModuleVersions = std::map<std::string, int64_t>;

// By the flat name of each state dict below `root`, whose own name is empty.
std::map<std::string, ModuleVersions> FindModuleVersions(const PyNode& root);

// As the attribute `_metadata` has them.
Value ToMetadata(const ModuleVersions& versions);

}  // namespace shardkeep
