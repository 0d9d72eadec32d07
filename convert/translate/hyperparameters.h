// Adam's step count and settings, which each framework keeps in another place.
#pragma once

#include <cstdint>
#include <optional>

#include "ckpt/model/source.h"
#include "convert/model/optimizer_state.h"
#include "convert/rules/expression.h"

namespace shardkeep {

// Returns the step count, if the source has one. Throws Error (kUnsupported) if parameters have
// taken different numbers of steps.
std::optional<int64_t> StoredOptimizerStep(const Source& source, const OptimizerState& optimizer);

// Returns those of Megatron's arguments lr, adam_beta1, adam_beta2, adam_eps and weight_decay that
// the parameter groups give. Throws Error (kUnsupported) if the groups differ in more than that
// some have no decay, or ask for an update that Megatron's Adam does not make.
Variables AdamArgs(const Source& source, const OptimizerState& optimizer);

// Throws Error (kUnsupported) if the optimizer has state that is not Adam's for one parameter.
void CheckOnlyAdamState(const Source& source, const OptimizerState& optimizer);

}  // namespace shardkeep
