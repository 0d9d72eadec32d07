#pragma once

#include <set>
#include <string>

#include "convert/containers/stored/assembly.h"
#include "convert/containers/torch/nesting.h"
#include "convert/containers/torch/torch_file.h"

namespace shardkeep {

// Adds `value`, a part of `file`, as tensors and objects. Their names are `name`, unless that is
// empty, and the keys and indices below it, joined with dots. As in PyTorch's distributed
// checkpoints, dicts are taken apart, and so are lists that hold tensors or dicts. The values that
// `whole` names stay one object each. Returns how the names were nested.
Nesting AddState(Assembly& assembly, const std::string& name, const Value& value,
                 const TorchFile& file, const std::set<std::string>& whole = {});

}  // namespace shardkeep
