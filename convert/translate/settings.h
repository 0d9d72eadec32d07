// Turns the YAML settings of Megatron-Bridge and NeMo 2 into the arguments that Megatron-LM would
// have stored. Both functions are for a source with Megatron's names.
#pragma once

#include "ckpt/model/source.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// Returns `source` with the settings of its YAML file in the object "args", or as it is if it has
// no such file. Throws Error (kInvalidArgument) if arguments that it has already contradict them.
SourcePtr WithSettingsAsArgs(SourcePtr source);

// Throws Error (kUnsupported) unless the YAML file of `source`, if there is one, fully determines
// what the model computes. For that, the built-in rules or `rules`, which may be null, must list
// the classes that it names.
void CheckSettingsAreComplete(const Source& source, const Rules* rules);

}  // namespace shardkeep
