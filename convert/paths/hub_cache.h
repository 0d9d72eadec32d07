// The folders in which the Hugging Face hub's client caches models.
#pragma once

#include <string>

#include "ckpt/io/file_system.h"

namespace shardkeep {

// The snapshot that "refs/main" names, if `path` is a model's folder in the hub's cache; else
// `path`.
std::string ResolveHubFolder(FileSystem& fs, const std::string& path);

// True for one revision of a model in the hub's cache, and for any path inside one.
bool IsInHubSnapshot(FileSystem& fs, const std::string& path);

// Throws Error (kCorrupt) unless `name`, which was read from the file `named_by`, is a plain path
// that stays inside the model's directory.
void RequireInside(const std::string& name, const std::string& named_by);

}  // namespace shardkeep
