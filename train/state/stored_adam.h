// Finds Adam's state for a model's weights among the entries of a checkpoint that any program
// wrote.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "train/state/stored_weights.h"

namespace shardkeep::train {

struct StoredAdam {
  // The index in the source of each tensor, by its name with a prefix of model_schema.h.
  std::map<std::string, size_t> tensors;
  std::optional<int64_t> step;  // Adam's step count, which is set exactly if there are moments.
};

// Returns Adam's state in `view`. `model` and `weights` are what FindModel and FindWeights have
// returned. Only rank 0 compares the copies of a tied weight's state, so call this inside
// Group::OnAll. Throws Error (kInvalidArgument or kUnsupported) for state that Adam cannot resume
// exactly.
StoredAdam FindAdam(const ModelView& view, const ModelWeights& model, const ModelSchema& schema,
                    const StoredWeights& weights, const Context& context);

}  // namespace shardkeep::train
