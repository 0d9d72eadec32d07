// The argument and the result of ModelView::Weights.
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
  // If true, the model is a transformers model, and may lie deep inside the module that was
  // trained.
  bool is_for_transformers = false;
  // What transformers puts before the names of a model that has a head, such as "model" or "bert".
  // It is empty for a type of model that is not known.
  std::string base_prefix;
  // The top-level modules of the base model for this model type, such as "embeddings" and
  // "encoder".
  std::vector<std::string> base_modules;
  // If true, the model is made of other models, so `base_prefix` may occur anywhere in its own
  // names.
  bool is_composite = false;
  // If set, this overrides ModelView::IsTrainingState. That is needed once a filter has left only
  // the weights of a training state.
  std::optional<bool> is_training_state;
  // If true, the user has renamed the tensors, so a prefix that might be a wrapper's is meant to
  // stay.
  bool is_renamed = false;
};

// The tensors of a checkpoint, sorted by how they relate to the model. Each tensor that is not
// optimizer state is in one of the three lists, as its index in Source::tensors().
struct ModelWeights {
  // The prefix before the model's own names, such as "model.". It does not include the components
  // that PyTorch's own wrappers insert, such as "_orig_mod".
  std::string wrapper;
  // The model's parameters and buffers, by its own names for them.
  std::map<std::string, size_t> tensors;
  // Weights outside the wrapper that were trained with the model, such as a head on top of it.
  // A result without them is not the model that was trained.
  std::vector<size_t> strays;
  // All remaining tensors: counters, random states, other modules, and second copies of the model
  // such as a moving average.
  std::vector<size_t> others;
};

}  // namespace shardkeep
