// Reads the optimizer state of Megatron's legacy layout.
#pragma once

#include "convert/formats/megatron/legacy_tensors.h"

namespace shardkeep::megatron {

// Adds the object "optimizer" to `assembly`, and the state of the parameters. A plain optimizer's
// state goes through `joiner` under the parameters' names, and the distributed optimizer's is added
// as buckets. State is left out if it is not certain which parameters it belongs to.
void AddLegacyOptimizer(Assembly& assembly, const LegacyRanks& checkpoint, TensorJoiner& joiner);

}  // namespace shardkeep::megatron
