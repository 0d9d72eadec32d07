#include "convert/hf/hf_weights.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/names.h"
#include "convert/torch/nesting.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace {

constexpr std::string_view kModelPrefix = "model.";
constexpr std::string_view kModulePrefix = "module.";

[[noreturn]] void FailSeveralModels(const Source& source,
                                    const std::vector<std::string>& wrappers) {
  Fail(ErrorKind::kInvalidArgument,
       "{}: there are several models, under {}. Choose one with --include.", source.path(),
       QuotedList(wrappers));
}

std::string WrapperByRules(const Source& source, const std::vector<std::string>& weights,
                           const Rules& rules) {
  std::set<std::string> wrappers;
  for (const std::string& name : weights) {
    if (const std::optional<RuleMatch> match = rules.Match(name)) wrappers.insert(match->wrapper);
  }
  if (wrappers.empty() || wrappers.contains("")) return "";
  if (wrappers.size() == 1) return *wrappers.begin();
  std::vector<std::string> candidates(wrappers.begin(), wrappers.end());
  const auto is_model = [](const std::string& wrapper) {
    return wrapper.starts_with(kModelPrefix);
  };
  if (std::ranges::count_if(candidates, is_model) == 1)
    return *std::ranges::find_if(candidates, is_model);
  FailSeveralModels(source, candidates);
}

int64_t CountUnder(const std::vector<std::string>& weights, const std::string& prefix) {
  return std::ranges::count_if(weights,
                               [&](const std::string& name) { return name.starts_with(prefix); });
}

bool HasWeightsName(std::string_view name) {
  return name.ends_with("weight") || name.ends_with("bias");
}

// The names under `wrapper` that stand beside `wrapper + key`, apart from second copies of those
// inside it, such as a moving average.
std::vector<std::string_view> NamesBeside(const std::vector<std::string>& weights,
                                          const std::string& wrapper, std::string_view key) {
  const std::string prefix = wrapper + std::string(key);
  std::set<std::string_view> inside;
  std::vector<std::string_view> beside;
  for (std::string_view name : weights) {
    if (name.starts_with(prefix)) {
      name.remove_prefix(prefix.size());
      while (name.starts_with(kModulePrefix)) name.remove_prefix(kModulePrefix.size());
      inside.insert(name);
    } else if (name.starts_with(wrapper)) {
      beside.push_back(name.substr(wrapper.size()));
    }
  }
  std::erase_if(beside, [&](std::string_view name) {
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
      if (inside.contains(name.substr(dot + 1))) return true;
    }
    return false;
  });
  return beside;
}

// "lm_head.weight" beside "model." shows that the prefix is the model's own. The class weights of a
// loss function do not.
bool IsHead(std::string_view name) {
  const std::string_view first = NameComponents(name).front();
  return HasWeightsName(name) && first != "criterion" && first.find("loss") == std::string::npos;
}

bool IsModelsKey(std::string_view wrapper) {
  wrapper.remove_suffix(1);
  const std::string_view key = NameComponents(wrapper).back();
  return key == "model" || key == "module" || key == "state_dict" || key == "model_state_dict";
}

// A module's state dict is flat, so the keys of the dicts around it are none of its names. Of
// several, only one with a usual key is taken for the model.
std::string WrapperByNesting(const Source& source) {
  std::vector<std::string> names;
  for (const TensorInfo& tensor : source.tensors()) {
    if (!IsOptimizerState(tensor.name)) names.push_back(tensor.name);
  }
  std::map<std::string, size_t> counts;
  ForEachLeaf(NestNames(source, names), [&](const std::string& name, const Value::Items& path) {
    const std::string key = path.empty() ? "" : ChildName(nullptr, path.back());
    if (key.find('.') != std::string::npos) ++counts[name.substr(0, name.size() - key.size())];
  });
  if (2 * counts[""] > names.size()) return "";
  counts.erase("");
  std::vector<std::string> wrappers;
  wrappers.reserve(counts.size());
  for (const auto& [wrapper, count] : counts) wrappers.push_back(wrapper);
  const auto doubt = [](const std::string& wrapper) {
    return IsModelsKey(wrapper) ? std::ranges::count(wrapper, '.')
                                : std::numeric_limits<ptrdiff_t>::max();
  };
  std::ranges::stable_sort(wrappers, {}, doubt);
  if (wrappers.size() > 1 && doubt(wrappers[0]) == doubt(wrappers[1]))
    FailSeveralModels(source, wrappers);
  if (wrappers.empty() || (!IsModelsKey(wrappers[0]) && 2 * counts.at(wrappers[0]) <= names.size()))
    return "";
  return WithoutTorchWrappers(wrappers[0]);
}

// `wrapper` is the part that is certain.
std::string WrapperByConvention(const std::vector<std::string>& weights, bool from_training_state,
                                std::string wrapper) {
  const auto strip_if_most = [&](std::string_view key) {
    const bool most = CountUnder(weights, wrapper + std::string(key)) >
                      std::ssize(NamesBeside(weights, wrapper, key));
    if (most) wrapper += key;
    return most;
  };
  const auto strip_modules = [&] {
    while (strip_if_most(kModulePrefix)) {
    }
  };
  // A LightningModule keeps the model as an attribute, inside its state dict.
  const bool is_nested = !wrapper.empty() && wrapper != "state_dict.";
  strip_if_most("state_dict.");
  const bool named = strip_if_most("model_state_dict.") || is_nested;
  strip_modules();
  // A bare "module." is around the model itself, whose own names may start with "model.".
  const std::string model = wrapper + std::string(kModelPrefix);
  if (!named && !wrapper.ends_with(kModulePrefix) && from_training_state &&
      CountUnder(weights, model) > 0 &&
      std::ranges::none_of(NamesBeside(weights, wrapper, kModelPrefix), IsHead)) {
    wrapper = model;
    strip_modules();
  }
  return wrapper;
}

std::string FindWrapper(const Source& source, const std::vector<std::string>& weights,
                        const Rules* rules, bool from_training_state) {
  std::string wrapper = rules != nullptr ? WrapperByRules(source, weights, *rules) : "";
  // In a bare model, weights beside an unknown prefix show that it is the model's own: a backbone
  // with a custom head.
  if (wrapper.empty() || (!from_training_state && !wrapper.starts_with(kModelPrefix) &&
                          CountUnder(weights, wrapper) < std::ssize(weights))) {
    return WrapperByConvention(weights, from_training_state && rules == nullptr,
                               rules == nullptr ? WrapperByNesting(source) : "");
  }
  return wrapper;
}

std::vector<std::string> WeightNames(const Source& source) {
  std::vector<std::string> weights;
  for (const TensorInfo& tensor : source.tensors()) {
    if (!IsOptimizerState(tensor.name)) weights.push_back(WithoutTorchWrappers(tensor.name));
  }
  return weights;
}

// transformers starts a weight that it does not find from random values, and only warns.
void NoteUnknownNames(const Source& result, const Rules& rules, const Context& context) {
  std::vector<std::string> unknown;
  for (const TensorInfo& tensor : result.tensors()) {
    const std::optional<RuleMatch> match = rules.Match(tensor.name);
    if (!match || !match->wrapper.empty()) unknown.push_back(tensor.name);
  }
  if (unknown.empty()) return;
  context.Note(
      fmt::format("warning: transformers' {} has no such weights, so check the configuration, or "
                  "use --rename: {}",
                  Quoted(rules.name), QuotedList(unknown)));
}

// The same where no rules tell what the names should be.
void NoteDoubtfulPrefix(const Source& result, const std::string& wrapper, bool from_training_state,
                        const Context& context) {
  std::set<std::string> prefixes;
  for (const TensorInfo& tensor : result.tensors()) {
    prefixes.insert(std::string(NameComponents(tensor.name).front()) + ".");
  }
  std::string doubtful(kModelPrefix);
  // Once a wrapper's "model." has gone, what is left is the model's own.
  if (wrapper.find(doubtful) != std::string::npos) return;
  if (!prefixes.contains(doubtful)) {
    if (!from_training_state || (!wrapper.empty() && prefixes.size() > 1)) return;
    doubtful = *prefixes.rbegin();
  }
  context.Note(fmt::format(
      "warning: there are no rules to check this model's names by, and they keep the prefixes {}. "
      "If one is a wrapper's and not the model's own, add an option such as --rename {}={}",
      QuotedList(std::vector(prefixes.begin(), prefixes.end())), Printable(wrapper + doubtful),
      Printable(wrapper)));
}

}  // namespace

bool IsTrainingState(const Source& source) {
  return std::ranges::any_of(
             source.tensors(),
             [](const TensorInfo& tensor) { return IsOptimizerState(tensor.name); }) ||
         !std::ranges::all_of(source.objects(), IsFileObject);
}

std::string ModelWrapper(const Source& source, const Rules* rules, bool from_training_state) {
  const std::vector<std::string> weights = WeightNames(source);
  // Rules that know none of the names say nothing about their prefixes.
  const auto is_known = [&](const std::string& name) { return rules->Match(name).has_value(); };
  if (rules != nullptr && std::ranges::none_of(weights, is_known)) rules = nullptr;
  return FindWrapper(source, weights, rules, from_training_state);
}

SourcePtr HfWeights(const SourcePtr& source, const Rules* rules, bool from_training_state,
                    const Context& context) {
  const std::string wrapper = ModelWrapper(*source, rules, from_training_state);
  Derivation derivation(source);
  std::vector<std::string> state;
  std::vector<std::string> others;
  std::erase_if(derivation.tensors, [&](const Derivation::Tensor& tensor) {
    const std::string& name = tensor.info.name;
    const bool is_state = IsOptimizerState(name);
    if (!is_state && WithoutTorchWrappers(name).starts_with(wrapper)) return false;
    (is_state ? state : others).push_back(name);
    return true;
  });
  for (Derivation::Tensor& tensor : derivation.tensors) {
    tensor.info.name = WithoutTorchWrappers(tensor.info.name).substr(wrapper.size());
  }
  if (derivation.tensors.empty()) {
    Fail(ErrorKind::kInvalidArgument, "{}: there are no model weights to export.", source->path());
  }
  if (!state.empty()) context.Note("left out optimizer state: " + QuotedList(state));
  if (!others.empty()) {
    context.Note(fmt::format("{}left out tensors outside {}: {}",
                             std::ranges::any_of(others, HasWeightsName) ? "warning: " : "",
                             Quoted(wrapper), QuotedList(others)));
  }
  SourcePtr result = std::move(derivation).Finish();
  if (rules != nullptr) {
    NoteUnknownNames(*result, *rules, context);
  } else {
    NoteDoubtfulPrefix(*result, wrapper, from_training_state, context);
  }
  return result;
}

}  // namespace shardkeep
