#pragma once

#include "convert/formats/megatron/legacy_tensors.h"

namespace shardkeep::megatron {

// Adds the object "optimizer", and the state of the parameters: by name for the plain optimizers,
// and as buckets for the distributed one. Leaves out state whose parameters are not certain.
void AddLegacyOptimizer(Assembly& assembly, const LegacyRanks& checkpoint, TensorJoiner& joiner);

}  // namespace shardkeep::megatron
