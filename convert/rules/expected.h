// The part of a rule file that says which weights a model has. Conditions and sizes are expressions
// on its configuration, as text.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace shardkeep {

struct ExpectedWeight {
  std::vector<std::string> names;  // Name patterns, with "{layer}" and "{expert}" for numbers.
  std::vector<std::string> shape;
  std::string when;
  std::string optional;  // The condition under which the weight may be missing.
  std::string layers;    // The expression for the number of layers.
  bool is_head = false;  // If true, the weight is in a head, so its name lacks the base prefix.
};

struct ExpectedWeights {
  std::string when = "True";  // The condition that a configuration must meet for the list to apply.
  // The model classes whose heads the list describes too, the most usual first.
  std::vector<std::string> classes;
  // Extra variables, each with the expression that computes it.
  std::map<std::string, std::string> sizes;
  std::vector<ExpectedWeight> weights;
};

}  // namespace shardkeep
