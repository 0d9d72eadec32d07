#include "convert/rules/rules.h"

#include <algorithm>
#include <span>

#include "ckpt/base/text.h"
#include "convert/containers/tensor_names.h"

namespace shardkeep {
namespace {

// Matches `pattern` against the start of `components`, and records layer and expert in `match`.
// Returns how many components it took, or 0 if it does not match.
size_t MatchStart(std::string_view pattern, std::span<const std::string_view> components,
                  bool stacks, RuleMatch& match) {
  for (size_t taken = 0; taken < components.size();) {
    const size_t dot = pattern.find('.');
    const std::string_view wanted = pattern.substr(0, dot);
    if (wanted == "{layer}" || wanted == "{expert}") {
      const bool is_layer = wanted == "{layer}";
      std::optional<int64_t>& number = is_layer ? match.layer : match.expert;
      number = components[taken].size() <= 9 ? ParseDecimal(components[taken]) : std::nullopt;
      if (!number && !stacks) return 0;
      (is_layer ? match.stacks_layers : match.stacks_experts) = !number;
      if (number) ++taken;
    } else if (wanted != components[taken++]) {
      return 0;
    }
    if (dot == std::string_view::npos) return taken;
    pattern.remove_prefix(dot + 1);
  }
  return 0;
}

}  // namespace

std::optional<RuleMatch> Rules::Match(std::string_view tensor_name, bool is_optimizer_state) const {
  const std::string plain = WithoutTorchWrappers(tensor_name);
  const std::vector<std::string_view> components = NameComponents(plain);
  for (size_t start = 0; start < components.size(); ++start) {
    for (const TensorRule& rule : tensors) {
      for (const std::string& pattern : rule.names) {
        RuleMatch match{&rule};
        const size_t taken =
            MatchStart(pattern, std::span(components).subspan(start), stacks, match);
        if (taken == 0 || (start + taken < components.size() && !is_optimizer_state)) continue;
        const bool has_base = !rule.is_head && start > 0 && components[start - 1] == base_prefix;
        match.wrapper =
            plain.substr(0, components[has_base ? start - 1 : start].data() - plain.data());
        return match;
      }
    }
  }
  return std::nullopt;
}

const std::vector<Rules>& BuiltinRules() {
  static const std::vector<Rules> kRules = [] {
    std::vector<Rules> rules;
    for (const auto& [name, text] : BuiltinRuleFiles()) rules.push_back(ParseRules(text, name));
    return rules;
  }();
  return kRules;
}

const Rules& MegatronRules() {
  return *std::ranges::find(BuiltinRules(), "megatron", &Rules::name);
}

bool MatchesPattern(std::string_view pattern, std::string_view name) {
  const std::vector<std::string_view> components = NameComponents(name);
  RuleMatch match;
  return MatchStart(pattern, components, false, match) == components.size();
}

}  // namespace shardkeep
