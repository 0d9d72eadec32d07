#pragma once

#include <optional>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns `source` with `partiality` in its contents, or `source` itself if that is empty.
SourcePtr WithPartiality(SourcePtr source, std::optional<Partiality> partiality);

}  // namespace shardkeep
