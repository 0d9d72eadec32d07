// A Hugging Face directory holds the whole model that its configuration describes. This makes such
// a model of a checkpoint, and checks one.
#pragma once

#include <string>
#include <vector>

#include "ckpt/context.h"
#include "convert/expected/expectations.h"
#include "convert/expected/weight_check.h"

namespace shardkeep {

struct HfModelOptions {
  bool allow_incomplete = false;  // Missing weights are no error.
  bool keeps_dtype = false;       // A cast has set the configuration's dtype already.
  bool is_config_given = false;   // The configuration did not come with the weights.
};

struct HfModel {
  SourcePtr source;
  std::string unchecked;  // As in WeightCheck.
};

// Returns the model's weights alone, under its own names, with a configuration whose dtype and
// vocab_size follow them. Throws Error (kInvalidArgument) if a weight is missing, surplus,
// misshapen or still wrapped, or if there is no configuration.
HfModel ExportableModel(const SourcePtr& source, const Expectations& expectations,
                        const HfModelOptions& options, const Context& context);

// Checks the model in a Hugging Face directory as it stands. `rules` may be null.
WeightCheck CheckHfModel(const SourcePtr& source, const Rules* rules);

}  // namespace shardkeep
