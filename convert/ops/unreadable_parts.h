// Keeps a conversion from passing off a part of its source for the whole.
#pragma once

#include "ckpt/model/source.h"
#include "convert/convert.h"

namespace shardkeep {

// Throws Error (kUnsupported) if `source` has entries that cannot be read and that the filters in
// `options` do not leave out. Unreadable optimizer state is accepted if `format` would drop it
// anyway. Throws Error (kInvalidArgument) if the result would join parts that do not make one
// model, such as weights and master weights that do not match.
void RequireWholeSource(const SourcePtr& source, Format format, const ConvertOptions& options);

}  // namespace shardkeep
