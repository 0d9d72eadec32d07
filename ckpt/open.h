#pragma once

#include <optional>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// True if `path` is a native checkpoint, even a damaged or unfinished one, or a run directory.
bool IsNativePath(FileSystem& fs, const std::string& path);

// Collective. Opens a native checkpoint, or the latest complete one of a run directory. Rank 0
// reads the manifest for all, so that every rank sees the same save. Throws Error: kNotFound if
// there is no checkpoint, or only an unfinished save; kCorrupt if its manifest is lost or damaged;
// kInvalidArgument if the ranks give different paths. A value of which the saving ranks held
// different copies is listed under its own name, but only Load and Convert can choose a copy to
// read.
SourcePtr OpenCheckpoint(const std::string& path, const Context& context = {});

// Opening looks at no shard. This says what is wrong with the first that is not there at its size,
// if `source` is a native checkpoint. Throws Error (kReplaced) if that has been overwritten or
// removed.
std::optional<std::string> FindMissingFile(const Source& source);

}  // namespace shardkeep
