#include "convert/names.h"

#include <algorithm>
#include <initializer_list>

namespace shardkeep {
namespace {

bool IsAmong(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

}  // namespace

std::vector<std::string_view> NameComponents(std::string_view name) {
  std::vector<std::string_view> components;
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    components.push_back(name.substr(0, dot));
    name.remove_prefix(dot + 1);
  }
  components.push_back(name);
  return components;
}

bool IsOptimizerState(std::string_view name) {
  return std::ranges::any_of(NameComponents(name), [](std::string_view component) {
    return IsAmong(component,
                   {"optimizer", "optimizers", "optimizer_states", "optimizer_state",
                    "optimizer_state_dict", "optim", "optim_state", "optim_state_dict", "opt_state",
                    "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg",
                    "exp_inf", "exp_avg_sq_row", "exp_avg_sq_col"});
  });
}

std::string WithoutTorchWrappers(std::string_view name) {
  std::string plain;
  for (const std::string_view component : NameComponents(name)) {
    if (IsAmong(component, {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}))
      continue;
    plain += component;
    plain += '.';
  }
  if (!plain.empty()) plain.pop_back();
  return plain;
}

}  // namespace shardkeep
