// Marks a Megatron checkpoint whose optimizer buckets have been given names. The naming itself is
// declared in convert/model/megatron/state.h.
#pragma once

#include "ckpt/model/value.h"
#include "convert/transform/derivation.h"

namespace shardkeep::megatron {

// Sets the objects of `derivation` that tell Megatron to load optimizer state by parameter, and not
// by bucket. `optimizers` has the fields of each optimizer of Megatron's ChainedOptimizer.
void DeclareFullyReshardable(Derivation& derivation, Value::Items optimizers);

}  // namespace shardkeep::megatron
