// The steps of a conversion that come before the target's files are laid out.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/convert.h"

namespace shardkeep {

// Returns `original` after the steps that `options` ask for: it is filtered, given its
// configuration, renamed, translated for `format` and cast. The result is computed as it is read.
// `target` is the path that the conversion writes, from which no side file is taken.
SourcePtr Prepare(const SourcePtr& original, const std::string& target, Format format,
                  const ConvertOptions& options, const Context& context);

}  // namespace shardkeep
