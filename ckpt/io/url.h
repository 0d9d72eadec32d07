// Refuses URLs where a path on a file system is needed.
#pragma once

#include <string>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// Throws Error (kInvalidArgument) if `path` is a URL. That includes one whose two slashes were
// folded into one, or that was put behind a directory, as libraries for paths do.
void RefuseUrl(FileSystem& fs, const std::string& path);

}  // namespace shardkeep
