#include "convert/companions.h"

#include <algorithm>
#include <array>

#include "ckpt/base/text.h"

namespace shardkeep {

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

bool IsHfCompanion(const ObjectInfo& object) {
  return IsFileObject(object) && IsHfCompanionName(object.name.substr(kFilePrefix.size()));
}

}  // namespace shardkeep
