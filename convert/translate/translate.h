// Between Megatron's names and layouts and those of transformers, as a rule file says. Results are
// lazy. Errors are kUnsupported for a model that the other side cannot express, and
// kInvalidArgument for tensors, arguments and configurations that do not belong together.
#pragma once

#include <cstdint>
#include <optional>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/model/model_view.h"
#include "convert/rules/rules.h"

namespace shardkeep {

struct ToHfOptions {
  // Only the weights, under their bare names. Otherwise they are model.<name>, and their state is
  // optimizer.{master,exp_avg,exp_avg_sq}.<name>.
  bool weights_only = false;
  bool with_tied_names = false;  // As aliases, which a module's state dict has.
  bool may_be_partial = false;   // Missing weights are no error.
  // The masters need not be compared with their weights, as they have been or do not matter.
  bool trusts_masters = false;
  // Optimizer state that cannot be translated keeps Megatron's names, and is no error.
  bool keeps_other_state = false;
};

// The source needs "args", a YAML file of settings or a configuration, and all that it has must
// agree. The result has a configuration. Without `rules`, built-in ones are chosen by the
// arguments.
SourcePtr ToHfNames(SourcePtr source, const Rules* rules, const ToHfOptions& options,
                    const Context& context);

struct ToMegatronOptions {
  int64_t tp = 1;                    // For which the vocabulary is padded.
  bool from_training_state = false;  // The weights may lie under a training state's key.
  bool may_be_partial = false;
};

// Returns the weights of a source that has the names of transformers, which `rules` know.
ModelWeights WeightsByRules(const ModelView& view, const Rules& rules, bool from_training_state);

// The source needs a configuration. The result has "args", with all that ToHfNames needs to give
// the same names and bytes back.
SourcePtr ToMegatronNames(const SourcePtr& source, const Rules& rules,
                          const ToMegatronOptions& options, const Context& context);

// These are for a source with Megatron's names, and leave one without "args" as it is.
// Pads the vocabulary as Megatron would for `tp` ranks, unless it was saved by that many.
SourcePtr WithVocabularyFor(SourcePtr source, int64_t tp, const Context& context);
// Has the arguments say which dtype the weights now have.
SourcePtr WithDTypeInArgs(SourcePtr source);

}  // namespace shardkeep
