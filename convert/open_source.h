#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Collective. Opens a checkpoint of any supported format, recognised by its contents: a native
// checkpoint or a run directory, a safetensors file, or a Hugging Face directory. Throws Error:
// kCorrupt if it is one of those but damaged, and another kind, with advice, if it is not.
SourcePtr OpenSource(const std::string& path, const Context& context = {});

}  // namespace shardkeep
