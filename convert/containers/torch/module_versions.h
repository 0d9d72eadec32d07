// Reads and writes the versions that PyTorch's modules record on their state_dict(). They must
// survive a conversion, because load_state_dict() takes a module without one for its oldest
// version, and may then change the values that it is given.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "ckpt/model/value.h"

namespace shardkeep {

class PyNode;

// Maps the name of each module within one state dict to its version.
using ModuleVersions = std::map<std::string, int64_t>;

// Returns the versions in each state dict at or below `root`, by the state dict's dotted name. The
// name of `root` itself is empty.
std::map<std::string, ModuleVersions> FindModuleVersions(const PyNode& root);

// Returns `versions` in the form of a state dict's attribute `_metadata`.
Value ToMetadata(const ModuleVersions& versions);

}  // namespace shardkeep
