// The question that ModelView::Weights is asked, and its answer.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardkeep {

// What is known about a model's own names from outside its checkpoint.
struct NameEvidence {
  // Tells whether the model has a weight of this name, by its rules or by reference weights.
  std::function<bool(const std::string& name)> is_expected;
  // The model is one of transformers', and may lie deep inside the module that was trained.
  bool is_for_transformers = false;
  // What transformers puts before the names of a model that has a head, such as "model" or "bert".
  // It is empty for a type of model that is not known.
  std::string base_prefix;
  // The first words of the names of that type's base model, such as "embeddings" and "encoder".
  std::vector<std::string> base_modules;
  // The model is made of other models, so `base_prefix` may stand anywhere in its own names.
  bool is_composite = false;
  // Overrides ModelView::IsTrainingState, for a source that a filter has left only the weights of.
  std::optional<bool> is_training_state;
  // The user has renamed the tensors, so a prefix that might be a wrapper's is meant to stay.
  bool is_renamed = false;
};

// Each tensor that is no optimizer state stands in one of the three lists, by its place in
// Source::tensors().
struct ModelWeights {
  // What stands before the model's own names, once the components of PyTorch's wrappers are gone.
  std::string wrapper;
  // Parameters and buffers, by the model's own names.
  std::map<std::string, size_t> tensors;
  // Weights outside the wrapper that were trained with the model, such as a head on top of it.
  // A result without them is not the model that was trained.
  std::vector<size_t> strays;
  // The rest: counters, random states, other modules, and second copies such as a moving average.
  std::vector<size_t> others;
};

}  // namespace shardkeep
