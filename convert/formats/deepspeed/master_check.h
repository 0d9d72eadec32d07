// Weights in training precision are their masters, rounded. That ties files to each other.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "convert/formats/deepspeed/model_states.h"

namespace shardkeep::deepspeed {

// Whether a few elements of `master`, from `from` on, round to those of `weights` from `at` on.
// Both count in row-major order. Empty if they are stored in a way that is costly to sample.
std::optional<bool> SampleAgrees(const FileSet& files, const StoredArray& weights, int64_t at,
                                 const StoredArray& master, int64_t from);

// Has verify compare all weights that are stored with their masters, and samples each rank's file
// now. `step` is the optimizer's. Throws Error (kCorrupt) if the counters disagree as well.
void CheckAgreement(Assembly& assembly, const std::string& prefix, const ModelStates& states,
                    const StoredTensors& masters, std::optional<int64_t> step);

}  // namespace shardkeep::deepspeed
