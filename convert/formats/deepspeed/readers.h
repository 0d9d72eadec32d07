// The readers for the kinds of DeepSpeed checkpoint. Each adds the tensors and objects of `tag` to
// the tag's Assembly, with any `prefix` before their names.
#pragma once

#include <string>

#include "convert/formats/deepspeed/model_states.h"
#include "convert/formats/deepspeed/tag.h"

namespace shardkeep::deepspeed {

// Reads a checkpoint of ZeRO stage 1, 2 or 3, or of BF16_Optimizer, in which the ranks' files hold
// parts of flat buffers.
void ReadZero(const Tag& tag, const std::string& prefix, ModelStates& states);

// Reads a checkpoint that was saved without ZeRO, in which the model's file holds the optimizer
// too.
void ReadUnpartitioned(const Tag& tag, const std::string& prefix, const ModelStates& states);

// Reads a universal checkpoint, which has a folder for each parameter.
void ReadUniversal(const Tag& tag);

}  // namespace shardkeep::deepspeed
