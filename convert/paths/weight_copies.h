// Keeps other copies of a model's weights from being carried along as side files.
#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Removes from `names`, the side files found in `directory`, each file at the top that holds a
// tensor of the same shape for every tensor of `weights`. Such a file is another copy of the model
// or a training checkpoint of it, whatever its name. Only the files' indexes are read.
void RemoveCopiesOfWeights(std::vector<std::string>& names, const std::string& directory,
                           const Source& weights, const Context& context);

// Returns whether RemoveCopiesOfWeights would look into a file of this `name`.
bool MayBeCopyOfWeights(const std::string& name);

}  // namespace shardkeep
