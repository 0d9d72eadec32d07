// Supplies the `_extra_state` objects that Megatron's loader asks for beside the weights.
#pragma once

#include "convert/transform/derivation.h"

namespace shardkeep::megatron {

// Adds None to `derivation` for each `_extra_state` that a loader asks for and that the base Source
// lacks. It includes those that only Transformer Engine has, unless Megatron itself laid out the
// checkpoint for a particular layer spec. `args` are the checkpoint's arguments.
void AddExtraStates(Derivation& derivation, const Value& args);

}  // namespace shardkeep::megatron
