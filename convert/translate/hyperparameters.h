// Reads Adam's step count and hyperparameters, which each framework keeps in a different place.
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
// the parameter groups give. Throws Error (kUnsupported) if the groups differ, other than in that
// some have no weight decay, or if they ask for an update that Megatron's Adam does not make.
Variables AdamArgs(const Source& source, const OptimizerState& optimizer);

// Throws Error (kUnsupported) if `optimizer` has state other than master weights, step counts and
// both of Adam's moments for each parameter.
void CheckOnlyAdamState(const Source& source, const OptimizerState& optimizer);

}  // namespace shardkeep
