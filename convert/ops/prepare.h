// The steps of a conversion that come before the target's files are laid out.
#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/convert.h"

namespace shardkeep {

// `original` with the given configuration, filtered, renamed, translated and cast.
SourcePtr Prepare(const SourcePtr& original, const std::string& target, Format format,
                  const ConvertOptions& options, const Context& context);

}  // namespace shardkeep
