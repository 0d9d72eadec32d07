// Between Megatron's names and layouts and those of transformers, as a rule file says. Results are
// lazy. Errors are kUnsupported for a model that the other side cannot express, and
// kInvalidArgument for tensors, arguments and configurations that do not belong together.
#pragma once

#include <cstdint>
#include <optional>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/rules/rules.h"

namespace shardkeep {

struct ToHfOptions {
  // Only the weights, under their bare names. Otherwise they are model.<name>, and their state is
  // optimizer.{master,exp_avg,exp_avg_sq}.<name>.
  bool weights_only = false;
  bool with_tied_names = false;  // As aliases, which a module's state dict has.
  bool may_be_partial = false;   // Weights were left out on purpose, so missing ones are no error.
};

// The source needs "args" or a configuration, which must agree if it has both. The result has a
// configuration. Without `rules`, built-in ones are chosen by the arguments.
SourcePtr ToHfNames(const SourcePtr& source, const Rules* rules, const ToHfOptions& options,
                    const Context& context);

struct ToMegatronOptions {
  int64_t tp = 1;                    // For which the vocabulary is padded.
  bool from_training_state = false;  // As for HfWeights.
  bool may_be_partial = false;
};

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
