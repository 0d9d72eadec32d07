// The settings of Megatron-Bridge and NeMo 2, as the arguments that Megatron-LM would have stored.
// Both functions are for a source with Megatron's names.
#pragma once

#include "ckpt/model/source.h"
#include "convert/rules/rules.h"

namespace shardkeep {

// Returns `source` with the settings of its YAML file in the object "args", or as it is if it has
// no such file. Throws Error (kInvalidArgument) if arguments that it has already contradict them.
SourcePtr WithSettingsAsArgs(SourcePtr source);

// Throws Error (kUnsupported) unless the YAML file, if there is one, says all about what the model
// computes. For that, the built-in rules or `rules`, which may be null, must list its classes.
void CheckSettingsAreComplete(const Source& source, const Rules* rules);

}  // namespace shardkeep
