// Which prefix of a checkpoint's names belongs to the code around the model. This is a part of
// ModelView.
#pragma once

#include <optional>
#include <string>

#include "ckpt/model/source.h"
#include "convert/model/model_weights.h"
#include "convert/model/state_entries.h"

namespace shardkeep {

// Returns the wrapper around Megatron's names, such as NeMo's "module.", if the source has those.
std::optional<std::string> FindMegatronWrapper(const Source& source, const StateEntries& state);

// These do the work of ModelView::Weights. `evidence.is_training_state` must be set.
ModelWeights SortMegatronWeights(const Source& source, const StateEntries& state,
                                 const std::string& wrapper);
ModelWeights SortWeights(const Source& source, const StateEntries& state,
                         const NameEvidence& evidence);

}  // namespace shardkeep
