#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// True if the directory has weights under the names that transformers looks for, even in part.
bool IsHfDirectory(FileSystem& fs, const std::string& path);

// The snapshot that "refs/main" names, if `path` is a model's folder in the hub's cache; else
// `path`.
std::string ResolveHubFolder(FileSystem& fs, const std::string& path);

// Names the code and the further chat templates, which a model may need but Shardkeep does not
// carry.
void NoteFilesLeftBehind(const std::string& path, const Context& context);

// Opens the weights that transformers would, with the configuration and tokenizer files as objects.
// Follows symbolic links, but no name from the index or the configuration that leads out of the
// directory.
SourcePtr OpenHfDirectory(const std::string& path, const Context& context);

}  // namespace shardkeep
