// The names that the files of weights have in a Hugging Face directory.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "convert/side_files/names.h"

namespace shardkeep {

inline constexpr std::string_view kHfWeightsName = "model.safetensors";
inline constexpr std::string_view kHfPickleName = "pytorch_model.bin";
inline constexpr std::string_view kHfPickleIndexName = "pytorch_model.bin.index.json";
inline constexpr std::string_view kHfIndexName = "model.safetensors.index.json";

// Returns a name such as "model-00001-of-00003.safetensors". `index` counts from 0.
std::string HfShardName(int64_t index, int64_t count);

// Returns whether `name` is model.safetensors, its index, or one of its numbered shards.
bool IsHfWeightsName(std::string_view name);
// Returns whether `name` is pytorch_model.bin, its index, or one of its numbered shards.
bool IsHfPickleName(std::string_view name);

// Returns whether `name` is the single file or the index of a variant of the weights, such as
// "model.fp16.safetensors".
bool IsHfVariantName(std::string_view name);

}  // namespace shardkeep
