#include "convert/translate/megatron_model.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/error.h"
#include "convert/model/model_view.h"
#include "convert/transform/derivation.h"
#include "convert/translate/weight_links.h"

namespace shardkeep {
namespace {

// Removes the tensors that `rule` covers from `weights`. Returns the names of those that are
// missing, stacked or numbered as the source has the others.
std::set<std::string> TakeRule(const WeightRule& rule, const Variables& variables,
                               const std::string& path, std::map<std::string, size_t>& weights) {
  std::set<std::string> missing = {MegatronForms(rule.names.front()).front()};
  for (const std::string& pattern : rule.names) {
    for (const std::string& form : MegatronForms(pattern)) {
      std::set<std::string> names;
      for (const Link& link : LinksOf(rule, form, variables, path)) names.insert(link.to.name);
      const size_t found =
          std::erase_if(names, [&](const auto& name) { return weights.erase(name) > 0; });
      if (found > 0 && !missing.empty()) missing = std::move(names);
    }
  }
  return missing;
}

}  // namespace

SourcePtr WithoutMegatronWrapper(SourcePtr source, const Context& context) {
  const ModelView view(*source);
  if (!view.HasMegatronNames()) return source;
  const ModelWeights weights = view.Weights();
  const std::string& wrapper = weights.wrapper;
  if (wrapper.empty()) return source;
  Derivation derivation(source);
  for (const auto& [name, index] : weights.tensors) derivation.tensors[index].info.name = name;
  for (const auto& [weight, entries] : view.Optimizer(weights, context).parameters) {
    for (const auto& [key, name] : entries) {
      const std::optional<size_t> index = source->FindTensor(name);
      const size_t at = name.rfind(wrapper + weight);
      if (index && at != std::string::npos)
        derivation.tensors[*index].info.name.erase(at, wrapper.size());
    }
  }
  for (Derivation::Object& object : derivation.objects) {
    if (object.info.name.starts_with(wrapper)) object.info.name.erase(0, wrapper.size());
  }
  return std::move(derivation).Finish();
}

void CheckMegatronModelIsWhole(const Source& source) {
  const std::optional<Variables> stored = ReadArgs(source);
  if (!stored) return;
  Variables args = WithFactsOf(source, *stored);
  const Rules* rules = RulesThatFit(args);
  if (rules == nullptr) return;
  // Only names are compared, so any vocabulary will do.
  args["vocab_size"] = args["padded_vocab_size"] = 1;
  const Variables variables = WithDerived(args, rules->megatron);
  std::map<std::string, size_t> weights = ModelView(source).Weights().tensors;
  std::erase_if(weights, [](const auto& entry) { return entry.first.starts_with(kCarriedPrefix); });
  std::set<std::string> done;
  std::set<std::string> missing;
  try {
    for (const WeightRule& rule : ActiveRules(*rules, Spelling::In(args), variables)) {
      if (done.insert(rule.names.front()).second)
        missing.merge(TakeRule(rule, variables, source.path(), weights));
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalidArgument) throw;
    return;  // The arguments lack a size, so they do not say which weights there are.
  }
  if (weights.empty() && !missing.empty()) FailMissing(source, {missing.begin(), missing.end()});
}

}  // namespace shardkeep
