#pragma once

#include "convert/transform/derivation.h"

namespace shardkeep::megatron {

// Adds None for each `_extra_state` that a loader asks for and that the derivation's base lacks.
// Those that only Transformer Engine has are added unless Megatron itself laid out the checkpoint
// for a layer spec.
void AddExtraStates(Derivation& derivation, const Value& args);

}  // namespace shardkeep::megatron
