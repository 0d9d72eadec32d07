// The sources that a run can load its first state from. They read and compute lazily. Each has a
// "model.<name>" for every weight of the schema, and no tensors but those that model_schema.h has
// prefixes for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ckpt/context.h"
#include "ckpt/model/source.h"
#include "train/state/model_schema.h"

namespace shardkeep::train {

// Returns random F32 weights for `schema`. Each element depends only on `seed`, the weight's name
// and the element's index.
SourcePtr FreshWeights(const ModelSchema& schema, uint64_t seed);

// Returns `source` with Megatron's names translated to those of transformers, which also gives it a
// configuration. Any other checkpoint is returned as it is. `config` is the text of a config.json
// that the user has named: it says where the vocabulary's padding starts, and must agree with
// Megatron's stored arguments. All ranks must call this together.
SourcePtr WithHfNames(const SourcePtr& source, const Context& context,
                      const std::optional<std::string>& config = std::nullopt);

// Returns the model in `source`, a result of WithHfNames, whatever program wrote it and whatever
// wrappers' prefixes it has. If `optimizer` is set, the result also has the stored master weights
// or remainders, and Adam's moments and step count. It has moments for all weights or for none, and
// has kAdamStepObject, an integer, exactly if it has moments.
//
// A note names stored tensors that are left out because they are no part of the model. All ranks
// must call this together. Throws the same Error on all ranks if a weight is missing or has another
// shape, if the checkpoint has weights that the model has no place for, or if `optimizer` is set
// and the stored state cannot be used.
SourcePtr AsTrainingState(const SourcePtr& source, const ModelSchema& schema, bool optimizer,
                          const Context& context);

// Returns `state`, which is a run's own checkpoint or comes from FreshWeights or AsTrainingState,
// in the given `precision`. The result has weights of that dtype, F32 moments, and exactly the
// master weights or remainders that `precision` asks for. They are made from the most precise
// values that are stored. Tensors that are in the right form already are passed through, as are all
// objects. Throws Error (kInvalidArgument) if a stored master weight or remainder does not fit its
// weight.
SourcePtr InPrecision(const SourcePtr& state, const Precision& precision);

}  // namespace shardkeep::train
