// Keeps other copies of a model's weights from being carried along as side files.
#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Removes from `names`, the side files found in `directory`, each file that MayBeCopyOfWeights
// accepts and that holds a tensor of the same shape for every tensor of `weights`. Such a file is
// another copy of the model or a training checkpoint of it. Only the files' indexes are read.
void RemoveCopiesOfWeights(std::vector<std::string>& names, const std::string& directory,
                           const Source& weights, const Context& context);

// Returns whether `name` is outside any subdirectory, has an extension of weights, and is no known
// side file.
bool MayBeCopyOfWeights(const std::string& name);

}  // namespace shardkeep
