// One reader for each kind of tag. `prefix` stands before all the names that it adds.
#pragma once

#include <string>

#include "convert/formats/deepspeed/model_states.h"
#include "convert/formats/deepspeed/tag.h"

namespace shardkeep::deepspeed {

// ZeRO 1, 2 and 3, and BF16_Optimizer: the ranks' files hold parts of flat buffers.
void ReadZero(const Tag& tag, const std::string& prefix, ModelStates& states);

// Without ZeRO, where the model's file holds the optimizer too.
void ReadUnpartitioned(const Tag& tag, const std::string& prefix, const ModelStates& states);

void ReadUniversal(const Tag& tag);

}  // namespace shardkeep::deepspeed
