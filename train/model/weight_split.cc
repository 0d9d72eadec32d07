#include "train/model/weight_split.h"

#include <stdexcept>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "ckpt/base/text.h"

namespace shardkeep::train {

WeightSplit::WeightSplit(const TransformerSpec& spec, int64_t tp) : spec_(spec), tp_(tp) {
  const std::map<std::string, int64_t> units = {{"heads", spec.heads}, {"kv_heads", spec.kv_heads}};
  for (const WeightInfo& info : spec.schema.weights) {
    const std::optional<RuleMatch> match = spec.schema.rules->Match(info.name);
    if (!match) throw std::logic_error("the rule file does not cover " + info.name);
    Weight& weight = weights_[info.name];
    weight.shape = info.shape;
    weight.is_vocabulary = info.name == spec.token_embedding || info.name == spec.head.weight ||
                           info.name == spec.head.bias;
    if (const auto& split = match->rule->tp) {
      weight.split = &*split;
      weight.units =
          split->unit.empty() ? info.shape[split->dim] / split->parts : units.at(split->unit);
    }
  }
}

std::string WeightSplit::NotDivided() const {
  for (const WeightInfo& info : spec_.schema.weights) {
    const auto& [shape, split, units, is_vocabulary] = weights_.at(info.name);
    if (split == nullptr || is_vocabulary || units % tp_ == 0) continue;
    if (split->shared && tp_ % units == 0) continue;
    if (split->unit.empty()) return fmt::format("the width {} of {}", units, Quoted(info.name));
    return fmt::format("the {} {}", units, split->shared ? "key/value heads" : split->unit);
  }
  return "";
}

int64_t WeightSplit::SharersOf(const std::string& name) const {
  const Weight& weight = weights_.at(name);
  if (weight.split == nullptr) return tp_;
  return weight.is_vocabulary ? 1 : CeilDiv(tp_, weight.units);
}

Sharding WeightSplit::PartOf(const std::string& name, int64_t rank) const {
  const Weight& weight = weights_.at(name);
  Sharding whole = Whole(name, weight.shape);
  if (weight.is_vocabulary) return PartOfVocabulary(std::move(whole), weight.split->dim, rank);
  const int64_t sharers = SharersOf(name);
  if (sharers == tp_) return whole;
  const int dim = weight.split->dim;
  std::vector<Sharding> parts;
  parts.reserve(weight.split->parts);
  for (int64_t i = 0; i < weight.split->parts; ++i) {
    parts.push_back(EvenSplit(EvenSplit(whole, dim, weight.split->parts, i), dim, tp_ / sharers,
                              rank / sharers));
  }
  return Fused(dim, parts);
}

int64_t WeightSplit::VocabularyPerRank() const {
  constexpr int64_t kAlignment = 64;
  return RoundUp(CeilDiv(spec_.limits.vocab_size, tp_), kAlignment);
}

Sharding WeightSplit::PartOfVocabulary(Sharding whole, int dim, int64_t rank) const {
  return EvenSplit(Padded(std::move(whole), dim, tp_ * VocabularyPerRank()), dim, tp_, rank);
}

}  // namespace shardkeep::train
