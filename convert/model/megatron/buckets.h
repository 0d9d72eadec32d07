#pragma once

#include "ckpt/model/value.h"
#include "convert/transform/derivation.h"

namespace shardkeep::megatron {

// Sets the objects that tell Megatron to load optimizer state by parameter. `optimizers` has the
// fields of each optimizer of the chain.
void DeclareFullyReshardable(Derivation& derivation, Value::Items optimizers);

}  // namespace shardkeep::megatron
