// Translates between Megatron's names and layouts and those of transformers, as a rule file says.
// The results rearrange data only when they are read. Errors are kUnsupported for a model that the
// other side cannot express, and kInvalidArgument for tensors, arguments and configurations that do
// not belong together.
#pragma once

#include <cstdint>
#include <optional>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/model/model_view.h"
#include "convert/rules/rules.h"

namespace shardkeep {

struct ToHfOptions {
  // If true, the result has only the weights, under the model's own names. Otherwise they are named
  // model.<name>, and their state optimizer.{master,exp_avg,exp_avg_sq}.<name>.
  bool weights_only = false;
  // If true, tied weights get their second names as aliases, as in a module's state dict.
  bool with_tied_names = false;
  bool may_be_partial = false;  // If true, missing weights get a note and are not an error.
  // If true, the master weights are not compared with their weights, because that has been done or
  // does not matter.
  bool trusts_masters = false;
  // If true, optimizer state that cannot be translated keeps Megatron's names, and is not an error.
  bool keeps_other_state = false;
};

// Returns `source`, which has Megatron's names, under those of transformers and with a config.json.
// `source` needs the object "args", a YAML file of settings or a config.json, and all of those that
// it has must agree. If `rules` is null, built-in rules are chosen by the arguments.
SourcePtr ToHfNames(SourcePtr source, const Rules* rules, const ToHfOptions& options,
                    const Context& context);

struct ToMegatronOptions {
  int64_t tp = 1;  // The number of tensor-parallel ranks for which the vocabulary is padded.
  // If true, the weights may lie under a training state's key, such as "model.".
  bool from_training_state = false;
  bool may_be_partial = false;
};

// Returns the weights of a source that has the names of transformers, which `rules` know.
ModelWeights WeightsByRules(const ModelView& view, const Rules& rules, bool from_training_state);

// Returns `source`, which has the names of transformers and must have a config.json, under
// Megatron's names. The result has the object "args", with all that ToHfNames needs to give the
// same names and bytes back.
SourcePtr ToMegatronNames(const SourcePtr& source, const Rules& rules,
                          const ToMegatronOptions& options, const Context& context);

// Returns `source`, which has Megatron's names, with its vocabulary padded as Megatron would for
// `tp` ranks. It is returned as it is if it has no "args", or was saved by that many ranks.
SourcePtr WithVocabularyFor(SourcePtr source, int64_t tp, const Context& context);
// Returns `source`, which has Megatron's names, with arguments that name the dtype that its weights
// now have. It is returned as it is if it has no "args".
SourcePtr WithDTypeInArgs(SourcePtr source);

}  // namespace shardkeep
