#pragma once

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// True if it holds more than a model: optimizer state, or values such as a step.
bool IsTrainingState(const Source& source);

// The model's weights alone, under the names that transformers gives them: without the prefixes of
// wrappers such as "module." and a training state's "model.". What is left out gets a note.
//
// "model." is also how many models' own names start. `rules`, if there are any, tell the two apart;
// without them it goes only if `from_training_state` is set and no other weight stands beside it.
SourcePtr HfWeights(const SourcePtr& source, const Rules* rules, bool from_training_state,
                    const Context& context);

// The prefix that HfWeights takes off, once PyTorch's own wrappers are gone.
std::string ModelWrapper(const Source& source, const Rules* rules, bool from_training_state);

}  // namespace shardkeep
