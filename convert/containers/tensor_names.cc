#include "convert/containers/tensor_names.h"

#include <algorithm>
#include <initializer_list>

namespace shardkeep {

std::vector<std::string_view> NameComponents(std::string_view name) {
  std::vector<std::string_view> components;
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    components.push_back(name.substr(0, dot));
    name.remove_prefix(dot + 1);
  }
  components.push_back(name);
  return components;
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
