#include "convert/model/containers.h"

#include <functional>

#include "convert/containers/tensor_names.h"
#include "convert/containers/torch/nesting.h"

namespace shardkeep {

Containers::Containers(const Source& source) : of_tensor_(source.tensors().size()) {
  if (!source.contents().metadata.contains(std::string(kNestingKey))) return;
  std::vector<std::string> names;
  names.reserve(source.tensors().size());
  for (const TensorInfo& tensor : source.tensors()) names.push_back(tensor.name);

  const std::function<void(const Nesting&, const std::string&)> visit =
      [&](const Nesting& container, const std::string& prefix) {
        all_.insert(prefix);
        if (!container.module_versions.empty()) state_dicts_.insert(prefix);
        for (const Nesting& child : container.children) {
          const std::string key = ChildName(nullptr, child.key);
          if (child.kind != Nesting::Kind::kLeaf) {
            visit(child, prefix + key + ".");
            continue;
          }
          if (key.find('.') != std::string::npos) state_dicts_.insert(prefix);
          order_.push_back(source.TensorIndex(prefix + key));
          of_tensor_[order_.back()] = prefix;
        }
      };
  visit(NestNames(source, names), "");
}

}  // namespace shardkeep
