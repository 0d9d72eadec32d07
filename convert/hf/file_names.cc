#include "convert/hf/file_names.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "ckpt/base/text.h"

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

bool IsHfCompanionName(std::string_view name) {
  constexpr auto kNames = std::to_array<std::string_view>({
      kHfConfigName,
      "generation_config.json",
      "hf_quant_config.json",
      "quantize_config.json",
      "preprocessor_config.json",
      "processor_config.json",
      "video_preprocessor_config.json",
      "tokenizer.json",
      "tokenizer_config.json",
      "special_tokens_map.json",
      "added_tokens.json",
      "chat_template.jinja",
      "chat_template.json",
      "vocab.json",
      "vocab.txt",
      "merges.txt",
      "normalizer.json",
      "tekken.json",
      "tokenizer.model",
      "tiktoken.model",
      "spiece.model",
      "spm.model",
      "sentencepiece.model",
      "sentencepiece.bpe.model",
      "source.spm",
      "target.spm",
      "bpe.codes",
  });
  const bool is_plain = name.find('/') == std::string_view::npos && Printable(name) == name;
  return std::ranges::find(kNames, name) != kNames.end() ||
         (is_plain && (name.ends_with(".tiktoken") || name.starts_with("tokenizer.model.v")));
}

}  // namespace shardkeep
