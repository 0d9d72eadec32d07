// Reads and saves the tensors that a model stores but does not train. It also finds out whether a
// checkpoint ties two weights.
#pragma once

#include <string>

#include "ckpt/model/source.h"
#include "ckpt/model/state_dict.h"
#include "train/state/model_schema.h"

namespace shardkeep::train {

// Gives each of `schema.untrained` its values from `checkpoint`. One that is not stored is removed
// from the schema, unless it is derived. Throws Error if a stored one has another shape.
void ReadUntrained(const Source& checkpoint, ModelSchema& schema);

// Adds each of `schema.untrained` to `state`, under kWeightPrefix. The state borrows their values
// from `schema`.
void DescribeUntrained(const ModelSchema& schema, StateDict& state);

// Returns `step`, a run's own checkpoint, without the untrained tensors, which are not loaded into
// the device.
SourcePtr WithoutUntrained(const SourcePtr& step, const ModelSchema& schema);

// Returns whether the checkpoint's model has both of the weights `first` and `second`, and they
// differ.
bool StoresApart(const Source& checkpoint, const std::string& first, const std::string& second);

}  // namespace shardkeep::train
