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

// True for one revision of a model in the hub's cache.
bool IsHubSnapshot(FileSystem& fs, const std::string& path);

// Names what else lies in the directory of `source`, such as code, adapters and further modules,
// which a model may need but Shardkeep does not carry.
void NoteFilesLeftBehind(const Source& source, const Context& context);

// Opens the weights that transformers would, or else the only variant, such as "fp16", with the
// configuration and tokenizer files as objects. Follows symbolic links, but no name from the index
// or the configuration that leads out of the directory.
SourcePtr OpenHfDirectory(const std::string& path, const Context& context);

}  // namespace shardkeep
