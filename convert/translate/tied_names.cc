#include "convert/translate/tied_names.h"

#include <algorithm>
#include <utility>

#include "convert/hf/config.h"
#include "convert/hf/hf_weights.h"
#include "convert/transform/derivation.h"
#include "convert/translate/slots.h"

namespace shardkeep {
namespace {

// Architectures differ in what a configuration without the key means, and their rules know it.
bool TiesHead(const Source& source, const Rules& rules) {
  const std::optional<ModelConfig> config = ReadModelConfig(source);
  const auto untied = rules.megatron.args.find("untie_embeddings_and_output_weights");
  return config && untied != rules.megatron.args.end() && !Holds(untied->second, config->values);
}

}  // namespace

SourcePtr WithTiedHead(SourcePtr source, const Rules& rules, bool from_training_state) {
  if (!TiesHead(*source, rules)) return source;
  const std::string wrapper = ModelWrapper(*source, &rules, from_training_state);
  const SlotTable table = SortWrappedTensors(*source, wrapper);
  const auto& weights = table[Slot::kWeight];
  // A base model alone lacks the prefix, and a classifier has another head.
  const auto is_in_base = [&](const auto& entry) {
    return entry.first.starts_with(rules.base_prefix + ".");
  };
  if (!std::ranges::all_of(weights, is_in_base)) return source;
  Derivation derivation(std::move(source));
  for (const WeightRule& rule : rules.megatron.weights) {
    for (const std::string& name : rule.tied) {
      if (rule.hf.empty() || !weights.contains(rule.hf.front()) || weights.contains(name)) continue;
      Derivation::Tensor alias = derivation.tensors[weights.at(rule.hf.front())];
      alias.info.alias_of = alias.info.alias_of.value_or(alias.info.name);
      alias.info.name = wrapper + name;
      derivation.tensors.push_back(std::move(alias));
    }
  }
  return std::move(derivation).Finish();
}

}  // namespace shardkeep
