// Checks that the files of a DeepSpeed checkpoint are from one save. The weights in training
// precision must be the master weights, rounded.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "convert/formats/deepspeed/model_states.h"

namespace shardkeep::deepspeed {

// Returns whether a few elements of `master`, starting at its element `from`, round to those of
// `weights` starting at `at`. Both count in row-major order. Returns nothing if either array is
// stored in a way that is costly to sample.
std::optional<bool> SampleAgrees(const FileSet& files, const StoredArray& weights, int64_t at,
                                 const StoredArray& master, int64_t from);

// Compares a sample from each rank's file of `masters` with the weights in `states`, and adds
// checks to `assembly` by which a verification compares them all. A sample that differs gives a
// warning. If the optimizer's `step` also differs from the model's, this throws Error (kCorrupt).
// Nothing is checked before the first optimizer step, or if the job's configuration lets the two
// differ.
void CheckAgreement(Assembly& assembly, const std::string& prefix, const ModelStates& states,
                    const StoredTensors& masters, std::optional<int64_t> step);

}  // namespace shardkeep::deepspeed
