// The types with which a model's weights are checked: what it should have, and what is wrong.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// The weights that a model must have, according to one source of evidence: a rule file or a
// reference model.
struct WeightList {
  std::string origin;        // The evidence as messages name it, such as "the 'llama' rules".
  std::string architecture;  // The model class that the list describes, if that is known.
  std::vector<TensorInfo> weights;
  std::set<std::string> optional;  // The names of the weights that may be missing.
  bool has_shapes = true;          // False if only names are known, as from a model's index file.
  bool has_head = true;  // If false, the list says nothing about modules that it does not mention.
  // A Source that holds these weights under these names, or null if their values are not known.
  SourcePtr values;
};

// Something that keeps a set of weights from being the model that its configuration describes.
struct ModelFlaw {
  std::string name;     // The name of the first tensor that the flaw is about, if any.
  std::string problem;  // A clause that says what is wrong.
  std::string advice;   // Sentences that say how to mend the model for a conversion, if any.
  // True if the flaw is only that weights are missing, as they are from a part of a model.
  bool is_absence = false;
  std::vector<Remedy> remedies;  // The options with which a conversion gets past the flaw.
};

}  // namespace shardkeep
