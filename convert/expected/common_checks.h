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

// Checks that the head is that of the configuration's class, with a row for each label.
std::vector<ModelFlaw> CheckHead(const FoundModel& model);

// Checks that no weight is empty, and that the configuration's width is that of the weights.
std::vector<ModelFlaw> CheckSizes(const FoundModel& model);

// Returns whether `name`, as a module has it, lies in the head of another class than the library's.
bool IsOfAnotherHead(const std::string& name, const LibraryNames& library);

}  // namespace shardkeep
