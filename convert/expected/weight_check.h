// Checks that a set of weights is the whole model that its configuration describes.
#pragma once

#include <string>
#include <vector>

#include "convert/expected/expectations.h"

namespace shardkeep {

struct WeightCheck {
  std::vector<ModelFlaw> flaws;
  // Weights that the model does not list, but that are second names for one that it does.
  std::vector<std::string> copies;
  // A clause on what there was no evidence to check, or empty.
  std::string unchecked;
};

// Compares names and shapes with the rules and with the reference, as far as there are any, and
// checks what holds for all models. Reads tensors only to prove that two are equal.
WeightCheck CheckWeights(const FoundModel& model, const Expectations& expectations);

}  // namespace shardkeep
