// Finds the transformers model in a checkpoint, using all that is known about the names that its
// weights should have.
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
  // This and `is_renamed` are passed on to the fields of NameEvidence with the same names.
  std::optional<bool> is_training_state;
  bool is_renamed = false;
};

// The model that FindModel has found in a source.
struct FoundModel {
  // The weights under the model's own names, with the source's objects.
  SourcePtr weights;
  ModelConfig config;  // The source's config.json, or an empty one if it has none.
  LibraryNames library;
  std::string wrapper;
  // The source's names of the tensors that are not in `weights`. ModelWeights explains `strays` and
  // `others`.
  std::vector<std::string> optimizer_state;
  std::vector<std::string> strays;
  std::vector<std::string> others;
  // The name that each weight has in the source, by the model's own name for it.
  std::map<std::string, std::string> stored_names;
};

// Returns the model that `source` holds. Throws Error (kInvalidArgument) if it is not certain which
// tensors are the model's.
FoundModel FindModel(const SourcePtr& source, const Expectations& expectations);

// Renames each tied weight of `model` that is stored under a second name alone, such as
// "lm_head.weight". It gets the original's name, which is the one that save_pretrained keeps and
// that every loader looks for.
void NameOriginalsOfTies(FoundModel& model);

// Returns what `expectations` and the configuration of `source` tell about the model's names, in
// the form that ModelView::Weights takes.
NameEvidence EvidenceFor(const Source& source, const Expectations& expectations);

}  // namespace shardkeep
