// Checks that apply to the weights of any model, and need no list of the names that it should have.
// Each returns the flaws that it finds.
#pragma once

#include <vector>

#include "convert/expected/expectations.h"

namespace shardkeep {

// Returns a flaw if `model` has tensors of an adapter, of pruning or of FSDP's flat parameters that
// have not been merged into its weights. No list of names can fit such a model. Tensors that
// `reference`, which may be null, has too are the model's own.
std::vector<ModelFlaw> FindUnmergedTensors(const FoundModel& model, const WeightList* reference);

// Checks that `model` has as many layers as its configuration says, and that no layer lacks a
// weight that all the others have.
std::vector<ModelFlaw> CheckLayers(const FoundModel& model);

// Checks that `model` has its embedding and its output head, and that tied weights have one shape.
std::vector<ModelFlaw> CheckEnds(const FoundModel& model);

// Checks that the head is that of the configuration's class, with a row for each label.
std::vector<ModelFlaw> CheckHead(const FoundModel& model);

// Checks that no weight is empty, and that the configuration's width is that of the weights.
std::vector<ModelFlaw> CheckSizes(const FoundModel& model);

// Returns whether the weight `name`, spelled as in a loaded module, belongs to the head of a
// different model class than the one that `library` describes.
bool IsOfAnotherHead(const std::string& name, const LibraryNames& library);

}  // namespace shardkeep
