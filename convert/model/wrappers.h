// Finds the wrapper of a checkpoint's model: the prefix that the training code around the model has
// put before its names, such as "module." or "state_dict.net.". This is a part of ModelView.
#pragma once

#include <optional>
#include <string>

#include "ckpt/model/source.h"
#include "convert/model/model_weights.h"
#include "convert/model/state_entries.h"

namespace shardkeep {

// Returns the prefix before Megatron's names, which may be empty, or is "module." for NeMo. Returns
// nothing if `source` does not have Megatron's names.
std::optional<std::string> FindMegatronWrapper(const Source& source, const StateEntries& state);

// These implement ModelView::Weights, for Megatron's names and for all others.
// `evidence.is_training_state` must be set.
ModelWeights SortMegatronWeights(const Source& source, const StateEntries& state,
                                 const std::string& wrapper);
ModelWeights SortWeights(const Source& source, const StateEntries& state,
                         const NameEvidence& evidence);

}  // namespace shardkeep
