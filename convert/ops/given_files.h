#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Returns `source` with the config.json at `path`. If `path` is a directory, the model's other
// files are taken from there too, and are read only when they are needed. They replace the source's
// files of the same names, and a tokenizer or a subdirectory replaces the source's as a whole. The
// source keeps its own weights of further modules, and gets no adapter from the directory.
//
// `target` is where the conversion writes. Whatever lies there, or at the source's path, is not
// taken. Throws Error (kInvalidArgument) if the result would be a mix of two tokenizers.
SourcePtr WithGivenFiles(SourcePtr source, const std::string& path, const std::string& target,
                         const Context& context);

}  // namespace shardkeep
