#include "convert/names.h"

#include <algorithm>
#include <initializer_list>

#include "ckpt/base/text.h"

namespace shardkeep {
namespace {

bool IsAmong(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// Optimizer.state_dict() under a key such as "opt" or "optimizer_G", or with its numbered
// parameters under any key.
bool HasTorchOptimizerShape(const std::vector<std::string_view>& words) {
  for (size_t i = 0; i < words.size(); ++i) {
    if (i > 0 && IsAmong(words[i], {"state", "param_groups"}) &&
        AsciiLower(words[i - 1]).find("opt") != std::string::npos) {
      return true;
    }
    if (i + 3 == words.size() && words[i] == "state" && ParseDecimal(words[i + 1]) &&
        IsAmong(words[i + 2], {"step", "sum", "mu", "eta", "ax", "acc_delta", "prev", "step_size",
                               "mu_product", "grad_avg", "row_var", "col_var", "variance"})) {
      return true;
    }
  }
  return false;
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
  const std::vector<std::string_view> components = NameComponents(name);
  return HasTorchOptimizerShape(components) ||
         std::ranges::any_of(components, [](std::string_view component) {
           return IsAmong(component, {"optimizer", "optimizers", "optimizer_states",
                                      "optimizer_state", "optimizer_state_dict", "optim",
                                      "optim_state", "optim_state_dict", "opt_state", "exp_avg",
                                      "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer",
                                      "square_avg", "exp_inf", "exp_avg_sq_row", "exp_avg_sq_col"});
         });
}

bool IsMasterKey(std::string_view key) {
  return key == "master" || key == "param" || key == "fp32_param" || key == "master_param";
}

std::string WithoutTorchWrappers(std::string_view name) {
  std::string plain;
  for (const std::string_view component : NameComponents(name)) {
    if (std::ranges::count(kTorchWrappers, component) > 0) continue;
    plain += component;
    plain += '.';
  }
  if (!plain.empty()) plain.pop_back();
  return plain;
}

}  // namespace shardkeep
