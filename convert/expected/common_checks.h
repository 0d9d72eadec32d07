// What holds for the weights of any model, with no list of their names.
#pragma once

#include <vector>

#include "convert/expected/expectations.h"

namespace shardkeep {

// Returns the flaws that make any list of names useless: tensors of an adapter or of pruning that
// have not been merged into the weights. Those that `reference` has too are the model's own.
std::vector<ModelFlaw> FindUnmergedTensors(const FoundModel& model, const WeightList* reference);

// Checks that the layers are those that the configuration counts, and that none lacks what all the
// others have.
std::vector<ModelFlaw> CheckLayers(const FoundModel& model);

// Checks that there is an embedding and a head, and that tied weights have one shape.
std::vector<ModelFlaw> CheckEnds(const FoundModel& model);

}  // namespace shardkeep
