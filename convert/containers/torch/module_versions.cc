#include "convert/containers/torch/module_versions.h"

#include <set>
#include <utility>

#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "convert/containers/pickle/pickle.h"

namespace shardkeep {
namespace {

using enum PyNode::Kind;

PyNode EntriesIn(PyNode dict) { return dict.Is(kDict) ? dict : dict.added_entries(); }

bool IsText(PyNode node) {
  return node.Is(kString) && node.text().size() <= kMaxNameBytes && IsUtf8(node.text());
}

ModuleVersions VersionsIn(PyNode metadata) {
  ModuleVersions versions;
  for (size_t i = 0; i < metadata.size(); i += 2) {
    const PyNode version = metadata[i + 1].Field("version");
    if (IsText(metadata[i]) && version.Is(kInt))
      versions.emplace(metadata[i].text(), version.integer());
  }
  return versions;
}

class Search {
 public:
  void Visit(PyNode node, const std::string& name, int depth) {
    const bool is_container = node.IsSequence() || EntriesIn(node).size() > 0;
    if (!is_container || depth > kMaxValueDepth || name.size() > kMaxNameBytes ||
        !seen_.insert(node.id()).second)
      return;
    if (const PyNode metadata = EntriesIn(node.state().Field("_metadata")); metadata.size() > 0) {
      // Each table is read only once. Many dicts may name one, and a small file must not fill the
      // memory.
      if (seen_.insert(metadata.id()).second) found_[name] = VersionsIn(metadata);
      return;
    }
    const std::string prefix = depth > 0 ? name + "." : "";
    if (node.IsSequence()) {
      for (size_t i = 0; i < node.size(); ++i) {
        if (node[i].IsObject() || node[i].size() > 0)
          Visit(node[i], prefix + std::to_string(i), depth + 1);
      }
      return;
    }
    const PyNode entries = EntriesIn(node);
    for (size_t i = 0; i < entries.size(); i += 2) {
      const PyNode key = entries[i];
      if (key.Is(kInt)) Visit(entries[i + 1], prefix + std::to_string(key.integer()), depth + 1);
      if (IsText(key)) Visit(entries[i + 1], prefix + std::string(key.text()), depth + 1);
    }
  }

  std::map<std::string, ModuleVersions> Take() && { return std::move(found_); }

 private:
  std::map<std::string, ModuleVersions> found_;
  std::set<uint32_t> seen_;
};

}  // namespace

std::map<std::string, ModuleVersions> FindModuleVersions(const PyNode& root) {
  Search search;
  search.Visit(root, "", 0);
  return std::move(search).Take();
}

Value ToMetadata(const ModuleVersions& versions) {
  Value::Entries entries;
  for (const auto& [name, version] : versions) {
    entries.emplace_back(name, Value::Dict({{"version", version}}));
  }
  return Value::Dict(std::move(entries));
}

}  // namespace shardkeep
