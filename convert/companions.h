// The files that travel with a model's weights through every format.
#pragma once

#include <string_view>

#include "ckpt/model/source.h"

namespace shardkeep {

inline constexpr std::string_view kHfConfigName = "config.json";

// Configuration and tokenizer files. A model card or code is not one.
bool IsHfCompanionName(std::string_view name);

// True if a Hugging Face directory has a place for the object.
bool IsHfCompanion(const ObjectInfo& object);

}  // namespace shardkeep
