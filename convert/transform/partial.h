// Marks a Source as only a part of a checkpoint.
#pragma once

#include <optional>

#include "ckpt/model/source.h"

namespace shardkeep {

// Returns `source` marked as only a part of a checkpoint, for the reason in `partiality`. Returns
// `source` itself if `partiality` is empty.
SourcePtr WithPartiality(SourcePtr source, std::optional<Partiality> partiality);

}  // namespace shardkeep
