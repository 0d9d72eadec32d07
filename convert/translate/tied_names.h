#pragma once

#include "ckpt/model/source.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// Adds, as an alias, the head that the source's configuration ties to the embedding, if no head is
// stored. A module's state dict has both names. `from_training_state` is as for HfWeights.
SourcePtr WithTiedHead(SourcePtr source, const Rules& rules, bool from_training_state);

}  // namespace shardkeep
