#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// True if the directory has weights under the names that transformers looks for, even in part.
bool IsHfDirectory(FileSystem& fs, const std::string& path);

// Opens the weights that transformers would, or else the only variant, such as "fp16", with the
// model's side files as objects. Follows symbolic links, but no name from the index or the
// configuration that leads out of the directory.
SourcePtr OpenHfDirectory(const std::string& path, const Context& context);

}  // namespace shardkeep
