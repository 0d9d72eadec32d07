// Adam's step count and settings, which each framework keeps in another place.
#pragma once

#include <cstdint>
#include <optional>

#include "ckpt/model/source.h"
#include "convert/rules/expression.h"

namespace shardkeep {

// From the objects of a Megatron, DeepSpeed or PyTorch training state, if they tell.
std::optional<int64_t> StoredOptimizerStep(const Source& source);

// Those of lr, adam_beta1, adam_beta2, adam_eps and weight_decay that the parameter groups of a
// DeepSpeed or PyTorch optimizer give. Groups differ in their decay, so that is the largest.
Variables AdamArgs(const Source& source);

}  // namespace shardkeep
