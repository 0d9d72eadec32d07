#include "convert/containers/torch/nesting.h"

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

#include "ckpt/base/text.h"
#include "convert/containers/json_file.h"
#include "convert/containers/pickle/python.h"
#include "convert/containers/torch/nesting_encoder.h"

namespace shardkeep {
namespace {

using enum Nesting::Kind;

using NameSet = std::unordered_set<std::string_view>;

void Encode(const Nesting& nesting, NestingEncoder& encoder) {
  if (nesting.kind == kLeaf) return encoder.Leaf(nesting.is_array);
  encoder.Open(nesting.kind);
  for (const Nesting& child : nesting.children) {
    if (child.key.kind() == Value::Kind::kInt) {
      encoder.Key(child.key.AsInt());
    } else {
      encoder.Key(child.key.AsString());
    }
    Encode(child, encoder);
  }
  encoder.Close(nesting.module_versions);
}

// Returns the part of the stored nesting `json` that leads to names in `unplaced`, and removes
// those names from the set. Returns nothing if it leads to none.
std::optional<Nesting> Restore(const Json& json, const std::string* name, NameSet& unplaced,
                               int depth) {
  if (!json.is_array() || json.empty() || depth > kMaxNestingDepth) {
    return unplaced.erase(name != nullptr ? *name : kRootName) > 0
               ? std::optional(Nesting{.is_array = json == 1})
               : std::nullopt;
  }
  Nesting nesting{json[0] == "l" ? kList : json[0] == "t" ? kTuple : kDict};
  nesting.children.reserve(json.size() / 2);
  std::string child_name = name != nullptr ? *name + '.' : std::string();
  const size_t prefix_size = child_name.size();
  for (size_t i = 1; i + 1 < json.size(); i += 2) {
    if (json[i].is_null() && json[i + 1].is_object()) {
      for (const auto& [module, version] : json[i + 1].items()) {
        if (version.is_number_integer()) nesting.module_versions[module] = version;
      }
    }
    if (!json[i].is_string() && !json[i].is_number_integer()) continue;
    Value key =
        json[i].is_string() ? Value(json[i].get<std::string>()) : Value(json[i].get<int64_t>());
    child_name.resize(prefix_size);
    child_name += json[i].is_string() ? std::string_view(key.AsString()) : ChildName(nullptr, key);
    std::optional<Nesting> child = Restore(json[i + 1], &child_name, unplaced, depth + 1);
    if (!child) continue;
    if (key != Value(nesting.children.size())) nesting.kind = kDict;
    child->key = std::move(key);
    nesting.children.push_back(std::move(*child));
  }
  return nesting.children.empty() ? std::nullopt : std::optional(std::move(nesting));
}

// Returns the stored nesting of `source`, if it has one.
std::optional<Json> StoredRoot(const Source& source) {
  const Attributes& metadata = source.contents().metadata;
  const auto stored = metadata.find(std::string(kNestingKey));
  if (stored == metadata.end()) return std::nullopt;
  return std::move(ParseJsonObject(stored->second, source.path() + ": " + stored->first)["root"]);
}

Nesting RestoreFrom(const Source& source, NameSet& unplaced) {
  const std::optional<Json> root = StoredRoot(source);
  return root ? Restore(*root, nullptr, unplaced, 0).value_or(Nesting{kDict}) : Nesting{kDict};
}

void AddKeys(const Json& json, const std::optional<std::string>& name,
             std::vector<std::pair<std::optional<std::string>, std::string>>& containers) {
  std::string keys;
  int64_t count = 0;
  for (size_t i = 1; json.is_array() && i + 1 < json.size(); i += 2) {
    if (!json[i].is_string() && !json[i].is_number_integer()) continue;
    if (count++ > 0) keys += '\0';
    const size_t start = keys.size();
    keys += json[i].is_string() ? std::string_view(json[i].get_ref<const std::string&>())
                                : std::to_string(json[i].get<int64_t>());
    if (json[i + 1].is_array()) {
      AddKeys(json[i + 1], (name ? *name + '.' : "") + keys.substr(start), containers);
    }
  }
  if (std::ranges::count(keys, '\0') == count - 1) containers.emplace_back(name, std::move(keys));
}

void Unite(Json& into, Json& from) {
  if (into.is_object() && from.is_object()) {
    into.update(from);
    return;
  }
  if (!into.is_array()) into.swap(from);
  if (!from.is_array()) return;
  std::map<Json, size_t> places;
  for (size_t i = 1; i + 1 < into.size(); i += 2) places.emplace(into[i], i + 1);
  for (size_t i = 1; i + 1 < from.size(); i += 2) {
    if (const auto place = places.find(from[i]); place != places.end()) {
      Unite(into[place->second], from[i + 1]);
    } else {
      into.push_back(std::move(from[i]));
      into.push_back(std::move(from[i + 1]));
    }
  }
}

void AddArrayNames(const Nesting& nesting, const std::string* name,
                   std::vector<std::string>& names) {
  if (nesting.is_array) names.push_back(name != nullptr ? *name : std::string(kRootName));
  for (const Nesting& child : nesting.children) {
    if (child.kind == kLeaf && !child.is_array) continue;
    const std::string child_name = ChildName(name, child.key);
    AddArrayNames(child, &child_name, names);
  }
}

// Returns whether any container has two equal keys. In a dict, the second would replace the first.
bool HasEqualKeys(const Nesting& nesting) {
  std::vector<std::string> numbers;
  NameSet keys(nesting.children.size());
  return std::ranges::any_of(nesting.children, [&](const Nesting& child) {
    const bool is_number = child.key.kind() == Value::Kind::kInt;
    if (is_number) numbers.reserve(nesting.children.size());  // `keys` points into the list.
    const std::string& key =
        is_number ? numbers.emplace_back(ChildName(nullptr, child.key)) : child.key.AsString();
    return !keys.insert(key).second || (child.kind != kLeaf && HasEqualKeys(child));
  });
}

void AddAtTop(Nesting& root, std::vector<std::string> names) {
  std::ranges::sort(names, NaturalLess);
  for (std::string& name : names) {
    root.kind = kDict;
    root.children.push_back({kLeaf, std::move(name)});
  }
}

Value Build(const Nesting& nesting, const std::string* name,
            const std::function<Value(const std::string&)>& leaf, bool tag_state_dicts) {
  if (nesting.kind == kLeaf) return leaf(name != nullptr ? *name : std::string(kRootName));
  Value::Entries entries;
  Value::Items items;
  for (const Nesting& child : nesting.children) {
    const std::string child_name = ChildName(name, child.key);
    Value value = Build(child, &child_name, leaf, tag_state_dicts);
    if (nesting.kind == kDict) {
      entries.emplace_back(child.key, std::move(value));
    } else {
      items.push_back(std::move(value));
    }
  }
  if (nesting.kind == kList) return Value::List(std::move(items));
  if (nesting.kind == kTuple) return Value::Tuple(std::move(items));
  Value dict = Value::Dict(std::move(entries));
  if (!tag_state_dicts || nesting.module_versions.empty()) return dict;
  return Value::Tagged(std::string(kStateDictTag),
                       Value::Tuple({std::move(dict), ToMetadata(nesting.module_versions)}));
}

void Visit(const Nesting& nesting, const std::string* name, Value::Items& path,
           const std::function<void(const std::string&, const Value::Items&)>& visit) {
  if (nesting.kind == kLeaf) visit(name != nullptr ? *name : std::string(kRootName), path);
  for (const Nesting& child : nesting.children) {
    const std::string child_name = ChildName(name, child.key);
    path.push_back(nesting.kind == kDict ? Value(ChildName(nullptr, child.key)) : child.key);
    Visit(child, &child_name, path, visit);
    path.pop_back();
  }
}

// Returns the nesting below `paths`, all of which share their first `depth` keys.
Nesting Gather(const std::vector<const Value::Items*>& paths, size_t depth) {
  Nesting nesting;
  std::map<std::string, size_t> places;
  std::vector<std::vector<const Value::Items*>> groups;
  for (const Value::Items* path : paths) {
    if (depth >= path->size() || depth > kMaxNestingDepth) continue;
    const Value& key = (*path)[depth];
    if (key.kind() != Value::Kind::kString && key.kind() != Value::Kind::kInt) continue;
    nesting.kind = key.kind() == Value::Kind::kInt ? kList : kDict;
    const auto [place, is_new] = places.emplace(ChildName(nullptr, key), groups.size());
    if (is_new) groups.emplace_back();
    groups[place->second].push_back(path);
  }
  for (const auto& group : groups) {
    nesting.children.push_back(Gather(group, depth + 1));
    nesting.children.back().key = (*group[0])[depth];
  }
  if (nesting.kind == kList) {
    std::ranges::stable_sort(nesting.children, {},
                             [](const Nesting& child) { return IntOf(&child.key); });
  }
  return nesting;
}

}  // namespace

Nesting NestingOfPaths(const std::vector<Value::Items>& paths) {
  std::vector<const Value::Items*> all;
  all.reserve(paths.size());
  for (const Value::Items& path : paths) all.push_back(&path);
  Nesting root = Gather(all, 0);
  root.kind = kDict;
  return root;
}

bool Nesting::IsFlat() const {
  return kind == kDict && std::ranges::all_of(children, [](const Nesting& child) {
           return child.kind == kLeaf && child.key.kind() == Value::Kind::kString;
         });
}

bool Nesting::IsImplied() const {
  const auto key_of = [](const Nesting& child) -> const std::string& {
    return child.key.AsString();
  };
  return IsFlat() && module_versions.empty() &&
         std::ranges::is_sorted(children, NaturalLess, key_of);
}

std::string ChildName(const std::string* parent, const Value& key) {
  const std::string text =
      key.kind() == Value::Kind::kInt ? std::to_string(key.AsInt()) : key.AsString();
  return parent != nullptr ? *parent + "." + text : text;
}

std::string EncodeNesting(const Nesting& nesting) {
  NestingEncoder encoder;
  Encode(nesting, encoder);
  return std::move(encoder).Finish();
}

std::string UniteNestings(std::span<const std::string> encoded) {
  if (encoded.size() == 1) return encoded[0];
  Json united;
  for (const std::string& each : encoded) Unite(united["root"], Json::parse(each)["root"]);
  return united.dump();
}

std::vector<std::string> ArrayNames(const Nesting& nesting) {
  std::vector<std::string> names;
  AddArrayNames(nesting, nullptr, names);
  return names;
}

Nesting NestNames(const Source& source, const std::vector<std::string>& names) {
  NameSet unplaced(names.begin(), names.end(), names.size());
  Nesting root = RestoreFrom(source, unplaced);
  if (root.kind == kLeaf && unplaced.empty()) return root;
  if (root.kind != kLeaf) {
    AddAtTop(root, std::vector<std::string>(unplaced.begin(), unplaced.end()));
    if (!HasEqualKeys(root)) return root;
  }
  Nesting flat{kDict};
  AddAtTop(flat, names);
  return flat;
}

std::vector<std::pair<std::optional<std::string>, std::string>> RecordedKeys(const Source& source) {
  std::vector<std::pair<std::optional<std::string>, std::string>> containers;
  if (const std::optional<Json> root = StoredRoot(source)) AddKeys(*root, std::nullopt, containers);
  return containers;
}

Value BuildNested(const Nesting& nesting, const std::function<Value(const std::string&)>& leaf,
                  bool tag_state_dicts) {
  return Build(nesting, nullptr, leaf, tag_state_dicts);
}

void ForEachLeaf(const Nesting& nesting,
                 const std::function<void(const std::string&, const Value::Items&)>& visit) {
  Value::Items path;
  Visit(nesting, nullptr, path, visit);
}

}  // namespace shardkeep
