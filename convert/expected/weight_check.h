// Checks that a set of weights is the whole model that its configuration describes.
#pragma once

#include <string>
#include <vector>

#include "convert/expected/expectations.h"

namespace shardkeep {

struct WeightCheck {
  std::vector<ModelFlaw> flaws;
  // The names of weights that the model should not have, but that are only copies of one that it
  // should, such as a tied head. An export leaves them out.
  std::vector<std::string> copies;
  // A clause that says what could not be checked for lack of evidence, or an empty string.
  std::string unchecked;
};

// Compares the names and shapes of `model` with the rules and the reference in `expectations`,
// where those are given, and checks what holds for all models. Reads tensors only to prove that two
// are equal.
WeightCheck CheckWeights(const FoundModel& model, const Expectations& expectations);

}  // namespace shardkeep
