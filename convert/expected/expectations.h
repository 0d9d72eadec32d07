// Finds the model of transformers in a checkpoint, with all that is known of its names.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ckpt/model/source.h"
#include "convert/expected/library_names.h"
#include "convert/expected/weight_list.h"
#include "convert/model/config.h"
#include "convert/model/model_weights.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// What is known of a model besides its checkpoint and its configuration. The pointers may be null.
struct Expectations {
  const Rules* rules = nullptr;
  const WeightList* reference = nullptr;
  std::optional<bool> is_training_state;  // These two are as in NameEvidence.
  bool is_renamed = false;
};

struct FoundModel {
  // The weights under the model's own names, with the source's objects.
  SourcePtr weights;
  ModelConfig config;  // Empty if the source has none.
  LibraryNames library;
  std::string wrapper;
  // The source's names of the tensors that are not in `weights`, as in ModelWeights.
  std::vector<std::string> optimizer_state;
  std::vector<std::string> strays;
  std::vector<std::string> others;
  // The source's name of each weight.
  std::map<std::string, std::string> stored_names;
};

// Throws Error (kInvalidArgument) if it is not certain which tensors are the model.
FoundModel FindModel(const SourcePtr& source, const Expectations& expectations);

// A tied weight may be stored under a second name alone. This gives it its first, which is the one
// that save_pretrained keeps and that every loader looks for.
void NameOriginalsOfTies(FoundModel& model);

// Returns the evidence that FindModel gives to ModelView.
NameEvidence EvidenceFor(const Source& source, const Expectations& expectations);

}  // namespace shardkeep
