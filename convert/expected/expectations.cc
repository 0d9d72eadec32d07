#include "convert/expected/expectations.h"

#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "convert/expected/module_names.h"
#include "convert/expected/rule_weights.h"
#include "convert/model/model_view.h"
#include "convert/model/words.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace {

LibraryNames LibraryNamesFor(const ModelConfig& config, const Rules* rules) {
  LibraryNames library(config, ArchitectureOf(config));
  if (!library.is_known && rules != nullptr) library.base_prefix = rules->base_prefix;
  return library;
}

// Returns whether transformers would load the names of `source` unchanged. Files may have a
// prefix that transformers removes or replaces itself, and that must not be taken for a wrapper's.
bool HasLibrarysNames(const Source& source, const LibraryNames& library) {
  std::set<std::string> modules;
  size_t count = 0;
  for (const TensorInfo& tensor : source.tensors()) {
    const std::string name = ModuleNameOf(tensor.name, library);
    const std::string module(Words(library.Bare(name))[0]);
    if (std::ranges::count(library.modules, module) == 0) continue;
    modules.insert(module);
    ++count;
  }
  // A wrapper may have the name of one module, such as "encoder", but not those of several.
  return 2 * count > source.tensors().size() &&
         (modules.size() > 1 || library.modules.size() == 1 || modules.contains("model"));
}

}  // namespace

NameEvidence EvidenceFor(const Source& source, const Expectations& expectations) {
  const ModelConfig config = ReadModelConfig(source).value_or(ModelConfig());
  const auto library = std::make_shared<LibraryNames>(LibraryNamesFor(config, expectations.rules));
  NameEvidence evidence{.is_for_transformers = true,
                        .base_prefix = library->base_prefix,
                        .base_modules = library->modules,
                        .is_composite = library->is_composite,
                        .is_training_state = expectations.is_training_state,
                        .is_renamed = expectations.is_renamed};

  if (HasLibrarysNames(source, *library)) {
    evidence.base_prefix.clear();
    evidence.base_modules.clear();
    evidence.is_renamed = true;
  }

  const auto names = std::make_shared<std::set<std::string, std::less<>>>();
  const auto add = [&](const WeightList& list) {
    for (const TensorInfo& weight : list.weights) {
      names->emplace(library->Bare(weight.name));
      names->emplace(library->Bare(ModuleNameOf(weight.name, *library)));
    }
  };
  if (expectations.reference != nullptr) add(*expectations.reference);
  if (expectations.rules != nullptr) {
    for (const WeightList& list : ExpectedByRules(*expectations.rules, config, "", source.path()))
      add(list);
  }
  if (!names->empty()) {
    for (const auto& [copy, original] : library->tied) names->insert(copy);
    evidence.is_expected = [library, names](const std::string& name) {
      return names->contains(library->Bare(name)) ||
             names->contains(library->Bare(ModuleNameOf(name, *library)));
    };
  } else if (expectations.rules != nullptr) {
    evidence.is_expected = [rules = expectations.rules](const std::string& name) {
      const std::optional<RuleMatch> match = rules->Match(name);
      return match && match->wrapper.empty();
    };
  }
  return evidence;
}

void NameOriginalsOfTies(FoundModel& model) {
  const LibraryNames& library = model.library;
  if (!library.ties_weights || library.tied.empty()) return;
  std::map<std::string, size_t, std::less<>> places;
  bool has_prefix = false;
  for (const TensorInfo& weight : model.weights->tensors()) {
    has_prefix |= library.Bare(weight.name) != weight.name;
    places.emplace(library.Bare(ModuleNameOf(weight.name, library)),
                   &weight - model.weights->tensors().data());
  }
  Derivation derivation(model.weights);
  for (const auto& [copy, original] : library.tied) {
    const auto place = places.find(copy);
    if (place == places.end() || !places.emplace(original, place->second).second) continue;
    const bool is_prefixed = has_prefix && !library.IsInHead(original);
    std::string& name = derivation.tensors[place->second].info.name;
    auto stored = model.stored_names.extract(name);
    stored.key() = name = (is_prefixed ? library.base_prefix + "." : "") + original;
    model.stored_names.insert(std::move(stored));
  }
  model.weights = std::move(derivation).Finish();
}

FoundModel FindModel(const SourcePtr& source, const Expectations& expectations) {
  const ModelView view(*source);
  const ModelConfig config = view.Config().value_or(ModelConfig());
  const ModelWeights weights = view.Weights(EvidenceFor(*source, expectations));
  FoundModel model{.config = config,
                   .library = LibraryNamesFor(config, expectations.rules),
                   .wrapper = weights.wrapper};
  for (const TensorInfo& tensor : source->tensors()) {
    if (view.IsOptimizerState(tensor.name)) model.optimizer_state.push_back(tensor.name);
  }
  for (const size_t index : weights.strays) model.strays.push_back(source->tensors()[index].name);
  for (const size_t index : weights.others) model.others.push_back(source->tensors()[index].name);

  Derivation derivation(source);
  derivation.tensors.clear();
  for (const auto& [name, index] : weights.tensors) {
    derivation.tensors.push_back({source->tensors()[index], index});
    model.stored_names[name] = std::exchange(derivation.tensors.back().info.name, name);
  }
  std::erase_if(derivation.left_out,
                [&](const std::string& name) { return view.IsOptimizerState(name); });
  model.weights = std::move(derivation).Finish();
  return model;
}

}  // namespace shardkeep
