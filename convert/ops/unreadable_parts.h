// Keeps a conversion from passing off a part of its source for the whole.
#pragma once

#include "ckpt/model/source.h"
#include "convert/convert.h"

namespace shardkeep {

// Throws Error (kUnsupported) if `source` has weights that cannot be read, or such optimizer state
// while `format` holds optimizer state, unless the filters in `options` give them up. Throws Error
// (kInvalidArgument) if the result would join parts that do not make one model.
void RequireWholeSource(const SourcePtr& source, Format format, const ConvertOptions& options);

}  // namespace shardkeep
