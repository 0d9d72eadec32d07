// Lazy Sources that a run can load its first state from. Each has a "model.<name>" for every weight
// of the inventory, and no tensors but those that inventory.h has prefixes for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "train/state/model_schema.h"

namespace shardkeep::train {

// F32 weights, each element of which depends only on the seed, the name and its index.
SourcePtr FreshWeights(const ModelSchema& schema, uint64_t seed);

// Collective. `source` with a Megatron checkpoint's names translated, which also gives it a
// configuration. Any other is returned as it is. `config` is the text of a config.json that the
// user has named: it says where the vocabulary's padding starts, and must agree with the arguments.
SourcePtr WithHfNames(const SourcePtr& source, const Context& context,
                      const std::optional<std::string>& config = std::nullopt);

// Collective. The model in a checkpoint that WithHfNames has given, whatever program wrote it and
// under whatever wrappers' prefixes. With `optimizer` it also has what is stored of master weights
// or remainders, and Adam's moments and step count: those for all weights or for none, and
// kAdamStepObject as an integer exactly if there are moments.
//
// What is left out unasked gets a note. Throws the same Error on all ranks if a weight is missing
// or has another shape, or if the checkpoint has weights that the model would silently do without.
SourcePtr AsTrainingState(const SourcePtr& source, const ModelSchema& schema, bool optimizer,
                          const Context& context);

// `state`, which is a run's own checkpoint or comes from one of the functions above, with the
// weights in the given dtype, F32 moments, and exactly the masters or remainders that `precision`
// asks for. They are made from the most precise values that are stored. What is stored in the right
// form already is passed through, as are all objects.
SourcePtr InPrecision(const SourcePtr& state, const Precision& precision);

}  // namespace shardkeep::train
