// Adds the configuration and the side files at `ConvertOptions::config_path` to a source.
#pragma once

#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// Returns `source` with the config.json at `path`. If `path` is a directory, the model's other side
// files are taken from there too, and are read only when they are needed. They replace the source's
// files of the same names, and a tokenizer or a subdirectory replaces the source's as a whole. The
// source keeps the weights of its own extra modules, and gets no adapter from the directory.
//
// `target` is where the conversion writes. Whatever lies there, or at the source's path, is not
// taken. Throws Error (kInvalidArgument) if the result would mix two tokenizers, or if a
// directory's config.json contradicts the source's.
SourcePtr WithGivenFiles(SourcePtr source, const std::string& path, const std::string& target,
                         const Context& context);

}  // namespace shardkeep
