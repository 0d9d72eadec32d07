#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Collective. Opens a checkpoint of any supported format, recognised by its contents: a file, a
// checkpoint's directory or a run directory. docs/converting.md lists the formats. Throws Error:
// kCorrupt if it is one of those but damaged, and another kind, with advice, if it is not.
SourcePtr OpenSource(const std::string& path, const Context& context = {});

// Collective. The paths of the checkpoints in a directory, damaged ones too: the steps of a run of
// any format, oldest first, the directory itself if it is one, and files such as "last.ckpt".
std::vector<std::string> ListCheckpoints(const std::string& run, const Context& context = {});

}  // namespace shardkeep
