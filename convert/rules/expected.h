// The part of a rule file that says which weights a model has. Conditions and sizes are expressions
// on its configuration, as text.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace shardkeep {

struct ExpectedWeight {
  std::vector<std::string> names;  // Patterns, with "{layer}" and "{expert}" for numbers.
  std::vector<std::string> shape;
  std::string when;
  std::string optional;  // The condition under which it may be missing.
  std::string layers;    // Their number.
  bool is_head = false;  // Its name does not have the base prefix.
};

struct ExpectedWeights {
  std::string when = "True";         // The configurations that the table describes.
  std::vector<std::string> classes;  // Those whose heads it describes too, the most usual first.
  std::map<std::string, std::string> sizes;  // Further variables.
  std::vector<ExpectedWeight> weights;
};

}  // namespace shardkeep
