#pragma once

#include <set>
#include <string>
#include <vector>

#include "ckpt/base/error.h"
#include "ckpt/model/source.h"

namespace shardkeep {

// The weights that a model must have, by one piece of evidence.
struct WeightList {
  std::string origin;        // For messages, such as "the 'llama' rules".
  std::string architecture;  // The class that it describes, if that is known.
  std::vector<TensorInfo> weights;
  std::set<std::string> optional;  // The names of those that may be missing.
  bool has_shapes = true;          // An index has only names.
  bool has_head = true;            // If not, it says nothing about modules that it does not list.
  SourcePtr values;                // Holds the weights under these names, if they are stored.
};

// Something that keeps a set of weights from being the model that its configuration describes.
struct ModelFlaw {
  std::string name;              // The name of the first tensor that it is about, if any.
  std::string problem;           // A clause.
  std::string advice;            // Sentences, for a conversion.
  bool is_absence = false;       // A part of a model has such flaws and no others.
  std::vector<Remedy> remedies;  // The options with which a conversion gets past the flaw.
};

}  // namespace shardkeep
