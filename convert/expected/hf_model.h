// A Hugging Face directory must hold the whole model that its config.json describes. These
// functions make such a model from a checkpoint, and check an existing directory.
#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "convert/expected/expectations.h"
#include "convert/expected/weight_check.h"

namespace shardkeep {

struct HfModelOptions {
  bool allow_incomplete = false;  // If true, missing weights get a note and are not an error.
  bool keeps_dtype = false;       // If true, a cast has set the configuration's dtype already.
  bool is_config_given = false;   // If true, the user gave the configuration separately.
};

struct HfModel {
  SourcePtr source;
  std::string unchecked;  // A clause on what could not be checked, or an empty string.
};

// Returns the model's weights alone, under its own names, with a configuration whose dtype and
// vocab_size follow them. Throws Error (kInvalidArgument) if a weight is missing, surplus,
// misshapen or still wrapped, or if there is no configuration.
HfModel ExportableModel(const SourcePtr& source, const Expectations& expectations,
                        const HfModelOptions& options, const Context& context);

// Checks the model in the Hugging Face directory `source` as it is, and reports names that
// still have a wrapper's prefix too. `rules` may be null.
WeightCheck CheckHfModel(const SourcePtr& source, const Rules* rules);

}  // namespace shardkeep
