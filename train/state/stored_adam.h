// Finds what Adam keeps for an inventory's weights among the entries of any checkpoint.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "train/state/stored_weights.h"

namespace shardkeep::train {

struct StoredAdam {
  std::map<std::string, size_t> tensors;  // From the names in inventory.h to places in the source.
  std::optional<int64_t> step;            // Exactly if there are moments.
};

// `model` and `weights` are what FindModel and FindWeights have given. Only rank 0 compares copies,
// so call this in a step of the group. Throws Error (kInvalidArgument or kUnsupported) for state
// that Adam cannot go on with exactly.
StoredAdam FindAdam(const ModelView& view, const ModelWeights& model, const ModelSchema& schema,
                    const StoredWeights& weights, const Context& context);

}  // namespace shardkeep::train
