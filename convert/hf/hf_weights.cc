#include "convert/hf/hf_weights.h"

#include <algorithm>
#include <set>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/names.h"
#include "convert/transform/derivation.h"

namespace shardkeep {
namespace {

constexpr std::string_view kModelPrefix = "model.";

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
  Fail(ErrorKind::kInvalidArgument,
       "{}: there are several models, under {}. Choose one with --include.", source.path(),
       QuotedList(candidates));
}

int64_t CountUnder(const std::vector<std::string>& weights, const std::string& prefix) {
  return std::ranges::count_if(weights,
                               [&](const std::string& name) { return name.starts_with(prefix); });
}

bool HasWeightsName(std::string_view name) {
  return name.ends_with("weight") || name.ends_with("bias");
}

// A weight beside `prefix`, such as "lm_head.weight" beside "model.", shows that the prefix is the
// model's own. A second copy of a weight inside it, such as a moving average, does not.
bool HasWeightBeside(const std::vector<std::string>& weights, const std::string& wrapper,
                     const std::string& prefix) {
  const std::set<std::string_view> all(weights.begin(), weights.end());
  const auto is_copy = [&](const std::string& name) {
    for (size_t dot = name.find('.', wrapper.size()); dot != std::string::npos;
         dot = name.find('.', dot + 1)) {
      if (all.contains(prefix + name.substr(dot + 1))) return true;
    }
    return false;
  };
  return std::ranges::any_of(weights, [&](const std::string& name) {
    return name.starts_with(wrapper) && !name.starts_with(prefix) && HasWeightsName(name) &&
           !is_copy(name);
  });
}

std::string WrapperByConvention(const std::vector<std::string>& weights, bool from_training_state) {
  std::string wrapper;
  const auto strip_if_most = [&](const char* key) {
    const bool most = 2 * CountUnder(weights, wrapper + key) > CountUnder(weights, wrapper);
    if (most) wrapper += key;
    return most;
  };
  strip_if_most("state_dict.");
  const bool named = strip_if_most("model_state_dict.");
  const std::string model = wrapper + "model.";
  if (!named && from_training_state && CountUnder(weights, model) > 0 &&
      !HasWeightBeside(weights, wrapper, model)) {
    wrapper = model;
  }
  while (strip_if_most("module.")) {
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
    return WrapperByConvention(weights, from_training_state && rules == nullptr);
  }
  return wrapper;
}

// transformers starts a weight that it does not find from random values, and only warns.
void NoteDoubtfulNames(const Source& result, const Rules* rules, const Context& context) {
  std::vector<std::string> doubtful;
  for (const TensorInfo& tensor : result.tensors()) {
    const std::optional<RuleMatch> match =
        rules != nullptr ? rules->Match(tensor.name) : std::nullopt;
    if (rules != nullptr ? !match || !match->wrapper.empty()
                         : tensor.name.starts_with(kModelPrefix)) {
      doubtful.push_back(tensor.name);
    }
  }
  if (doubtful.empty()) return;
  context.Note(rules != nullptr ? fmt::format("warning: transformers' {} has no such weights, so "
                                              "check the configuration, or use --rename: {}",
                                              Quoted(rules->name), QuotedList(doubtful))
                                : "names that start with 'model.' are kept. If that is a wrapper's "
                                  "prefix and not the model's own, add --rename model.=");
}

}  // namespace

bool IsTrainingState(const Source& source) {
  return std::ranges::any_of(
             source.tensors(),
             [](const TensorInfo& tensor) { return IsOptimizerState(tensor.name); }) ||
         !std::ranges::all_of(source.objects(), IsFileObject);
}

SourcePtr HfWeights(const SourcePtr& source, const Rules* rules, bool from_training_state,
                    const Context& context) {
  std::vector<std::string> weights;
  for (const TensorInfo& tensor : source->tensors()) {
    if (!IsOptimizerState(tensor.name)) weights.push_back(WithoutTorchWrappers(tensor.name));
  }
  const std::string wrapper = FindWrapper(*source, weights, rules, from_training_state);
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
  // Once a wrapper's "model." has gone, another is the model's own.
  if (rules != nullptr || wrapper.find(kModelPrefix) == std::string::npos) {
    NoteDoubtfulNames(*result, rules, context);
  }
  return result;
}

}  // namespace shardkeep
