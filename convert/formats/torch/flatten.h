// Flattens the nested containers of a torch.save file into tensors and objects with dotted names.
#pragma once

#include <set>
#include <string>

#include "convert/containers/stored/assembly.h"
#include "convert/containers/torch/nesting.h"
#include "convert/containers/torch/torch_file.h"

namespace shardkeep {

// Adds `value`, a part of `file`, to `assembly` as tensors and objects. Each is named by `name`,
// unless that is empty, and the keys and indices below it, joined with dots. As in PyTorch's
// distributed checkpoints, dicts are taken apart, and so are lists that hold tensors or dicts. A
// container without tensors stays one object if it is empty or large, or if its keys cannot be
// names. So does a value whose name is in `whole`. Returns how the names were nested.
Nesting AddState(Assembly& assembly, const std::string& name, const Value& value,
                 const TorchFile& file, const std::set<std::string>& whole = {});

}  // namespace shardkeep
