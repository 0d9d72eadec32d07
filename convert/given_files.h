#pragma once

#include <string>

#include "ckpt/io/file_system.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Returns `source` with the config.json at `path`. If `path` is a directory, the model's other
// files are taken from there too.
SourcePtr WithGivenFiles(SourcePtr source, const std::string& path, FileSystem& fs);

}  // namespace shardkeep
