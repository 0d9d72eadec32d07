#include "convert/formats/hf/file_names.h"

#include <fnmatch.h>

#include <fmt/core.h>

namespace shardkeep {
namespace {

bool Matches(const char* pattern, std::string_view name) {
  return fnmatch(pattern, std::string(name).c_str(), FNM_PATHNAME) == 0;
}

}  // namespace

std::string HfShardName(int64_t index, int64_t count) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", index + 1, count);
}

bool IsHfWeightsName(std::string_view name) {
  return name == kHfWeightsName || name == kHfIndexName ||
         Matches("model-[0-9]*[0-9]-of-[0-9]*[0-9].safetensors", name);
}

bool IsHfPickleName(std::string_view name) {
  return name == kHfPickleName || name == kHfPickleIndexName ||
         Matches("pytorch_model-[0-9]*[0-9]-of-[0-9]*[0-9].bin", name);
}

bool IsHfVariantName(std::string_view name) {
  return Matches("model.safetensors.index.?*.json", name) ||
         (Matches("model.?*.safetensors", name) && !Matches("*[0-9]-of-[0-9]*", name));
}

}  // namespace shardkeep
