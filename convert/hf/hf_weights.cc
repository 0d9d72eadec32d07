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

std::string WrapperByConvention(const std::vector<std::string>& weights, bool from_training_state) {
  std::string wrapper;
  const auto count_under = [&](const std::string& prefix) {
    return std::ranges::count_if(weights,
                                 [&](const std::string& name) { return name.starts_with(prefix); });
  };
  if (from_training_state) {
    for (const char* key : {"model.", "state_dict.", "model_state_dict."}) {
      if (wrapper.empty() && count_under(key) > 0) wrapper = key;
    }
  }
  while (count_under(wrapper) > 0 && count_under(wrapper + "module.") == count_under(wrapper)) {
    wrapper += "module.";
  }
  return wrapper;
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
  const std::string wrapper = rules != nullptr ? WrapperByRules(*source, weights, *rules)
                                               : WrapperByConvention(weights, from_training_state);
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
    context.Note(
        fmt::format("left out tensors outside {}: {}", Quoted(wrapper), QuotedList(others)));
  }
  return std::move(derivation).Finish();
}

}  // namespace shardkeep
