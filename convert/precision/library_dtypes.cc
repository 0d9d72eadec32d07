#include "convert/precision/library_dtypes.h"

#include <algorithm>

#include "ckpt/base/text.h"
#include "ckpt/model/naming.h"

namespace shardkeep {
namespace {

// Returns null if the table has no entry for this model type or class.
const Json* FindDTypeEntry(const Json& model) {
  static const Json kTable = Json::parse(TransformersDTypesText());
  for (const Json& entry : kTable.at("entries")) {
    if (std::ranges::count(entry.at("models"), model) > 0) return &entry;
  }
  return nullptr;
}

const Json& FieldOrNull(const Json& object, const char* key) {
  static const Json kNull;
  const auto found = object.find(key);
  return found != object.end() ? *found : kNull;
}

// Removes the last dotted part from `name`, and returns it.
std::string_view TakeLastPart(std::string_view& name) {
  const size_t dot = name.rfind('.');
  const std::string_view part = name.substr(dot + 1);
  name = name.substr(0, dot == std::string_view::npos ? 0 : dot);
  return part;
}

bool HasEnding(std::string_view name, std::string_view ending) {
  while (!ending.empty()) {
    const std::string_view wanted = TakeLastPart(ending);
    const std::string_view part = TakeLastPart(name);
    if (wanted == "#" ? !ParseDecimal(part) : part != wanted) return false;
  }
  return true;
}

// Returns the text that `endings` has for the end of `name`, or null.
const std::string* FindByEnding(const Json& endings, std::string_view name) {
  for (auto item = endings.begin(); item != endings.end(); ++item) {
    if (HasEnding(name, item.key())) return &item->get_ref<const std::string&>();
  }
  return nullptr;
}

bool ContainsPattern(const Json& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const Json& pattern) {
    std::string glob = "*" + pattern.get<std::string>() + "*";
    std::ranges::replace(glob, '.', '?');
    return MatchesGlob(glob, name);
  });
}

}  // namespace

LibraryDTypes::LibraryDTypes(const Json& config) {
  std::vector<const Json*> pending = {&config};
  while (!pending.empty()) {
    const Json& part = *pending.back();
    pending.pop_back();
    AddModel(part);
    for (const Json& value : part) {
      if (value.is_object()) pending.push_back(&value);
    }
  }
}

void LibraryDTypes::AddModel(const Json& config) {
  const Json& classes = FieldOrNull(config, "architectures");
  const Json* entry = classes.is_array() && !classes.empty() ? FindDTypeEntry(classes[0]) : nullptr;
  if (entry == nullptr) entry = FindDTypeEntry(FieldOrNull(config, "model_type"));
  if (entry != nullptr && std::ranges::count(entries_, entry) == 0) entries_.push_back(entry);
}

DType LibraryDTypes::Of(const std::string& name, DType wanted) const {
  const std::string* in_model = &name;
  DType dtype = wanted;
  for (const Json* entry : entries_) {
    if (const std::string* renamed = FindByEnding(FieldOrNull(*entry, "renamed"), name))
      in_model = renamed;
    if (const std::string* fixed = FindByEnding(FieldOrNull(*entry, "fixed"), name))
      dtype = ParseDType(*fixed).value();
  }
  if (BitsPerElement(wanted) != 16) return dtype;
  // transformers applies the patterns of each sub-model to the names of the whole model.
  const bool stays_wide = std::ranges::any_of(entries_, [&](const Json* entry) {
    return ContainsPattern(FieldOrNull(*entry, "fp32"), *in_model) ||
           (wanted == DType::kF16 &&
            ContainsPattern(FieldOrNull(*entry, "fp32_in_f16"), *in_model));
  });
  return stays_wide ? DType::kF32 : dtype;
}

}  // namespace shardkeep
