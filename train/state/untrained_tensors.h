// What a checkpoint says about its model, beyond config.json and the weights' values.
#pragma once

#include <string>

#include "ckpt/model/source.h"
#include "ckpt/model/state_dict.h"
#include "train/state/model_schema.h"

namespace shardkeep::train {

// Gives the inventory's carried tensors their stored values. One that is not stored is dropped,
// unless it is derived. Throws Error if one has another shape.
void ReadUntrained(const Source& checkpoint, ModelSchema& schema);

// Adds them under kWeightPrefix. `inventory` is borrowed.
void DescribeUntrained(const ModelSchema& schema, StateDict& state);

// A run's own checkpoint, with only what is to be loaded into the device.
SourcePtr WithoutUntrained(const SourcePtr& step, const ModelSchema& schema);

// Returns whether the checkpoint's model has both of these weights, and they differ.
bool StoresApart(const Source& checkpoint, const std::string& first, const std::string& second);

}  // namespace shardkeep::train
