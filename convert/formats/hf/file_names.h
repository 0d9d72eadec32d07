// Which files of a Hugging Face directory are part of the checkpoint.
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

// "model-00001-of-00003.safetensors", counting `index` from 0.
std::string HfShardName(int64_t index, int64_t count);

// The single file, the index or a numbered shard.
bool IsHfWeightsName(std::string_view name);
// The same for weights that torch.save wrote.
bool IsHfPickleName(std::string_view name);

// The single file or the index of a variant: "model.fp16.safetensors".
bool IsHfVariantName(std::string_view name);

}  // namespace shardkeep
