#include "convert/expected/library_names.h"

#include <algorithm>
#include <set>

#include "convert/containers/json_file.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep {
namespace {

const Json& NamesTable() {
  static const Json kTable = Json::parse(TransformersNamesText());
  return kTable;
}

// Returns the value of `fact` for the class `architecture`, or else for the model `type`. Returns
// null if the table has it for neither.
const Json* FindFact(const char* fact, const std::string& architecture, const std::string& type) {
  for (const std::string& key : {architecture, type}) {
    if (key.empty() || key.find(' ') != std::string::npos) continue;
    for (const Json& entry : NamesTable().at(fact)) {
      if ((" " + entry.at("of").get<std::string>() + " ").find(" " + key + " ") != key.npos)
        return &entry.at("is");
    }
  }
  return nullptr;
}

// Returns `pattern`, changed to match only from the start of a name's component. transformers
// itself lets "attn.bias" match "c_attn.bias" too, which would hide real weights.
NamePattern AtWordStart(const std::string& pattern) {
  return NamePattern(R"((?:^|\.|(?=\.))(?:)" + pattern + ")");
}

SpellingRule ParseSpellingRule(const Json& json, const std::optional<std::string>& scope) {
  using enum SpellingRule::How;
  const std::map<std::string, SpellingRule::How> kinds = {{"", kRename},
                                                          {"stack", kStack},
                                                          {"join", kJoin},
                                                          {"split", kSplit},
                                                          {"transpose", kTranspose}};
  SpellingRule rule{.how = kinds.at(json.value("how", "")),
                    .to = json.at("to"),
                    .dim = json.value("dim", 0),
                    .scope = scope};
  for (const Json& pattern : json.at("from")) rule.from.emplace_back(pattern.get<std::string>());
  return rule;
}

// Adds the types of the models whose configurations `value` nests, at any depth.
void AddNestedTypes(const Value& value, std::set<std::string>& types) {
  if (const std::optional<std::string> type = StringOf(FindField(value, "model_type")))
    types.insert(*type);
  for (const auto& [key, nested] : EntriesOf(&value)) AddNestedTypes(nested, types);
}

}  // namespace

LibraryNames::LibraryNames(const ModelConfig& config, const std::string& architecture) {
  const auto fact = [&](const char* name) {
    const Json* found = FindFact(name, architecture, config.model_type);
    return found != nullptr ? *found : Json();
  };
  const Json prefix = fact("base_prefix");
  is_known = prefix.is_string();
  if (is_known) base_prefix = prefix;
  if (const Json word = fact("embedding"); word.is_string()) embedding = word;
  for (const Json& module : fact("modules")) modules.push_back(module);
  for (const Json& module : fact("head")) head.push_back(module);
  has_other_layers = fact("has_other_layers") == true;
  has_own_code = std::ranges::any_of(EntriesOf(config.Find("auto_map")), [](const auto& entry) {
    return KeyName(entry.first).starts_with("AutoModel");
  });
  const std::optional<bool> ties = BoolOf(config.Find("tie_word_embeddings"));
  const std::optional<bool> text_ties =
      BoolOf(FieldOf(config.Find("text_config"), "tie_word_embeddings"));
  ties_weights = ties.value_or(!is_known || fact("ties_by_default") == true) || text_ties == true;

  const Json ties_of_class = fact("tied");
  for (const auto& [copy, original] : ties_of_class.items()) {
    const bool is_name = (copy.ends_with("weight") || copy.ends_with("bias")) &&
                         copy.find_first_of(R"(\*(+[)") == std::string::npos;
    if (is_name) {
      const std::string name = original;
      tied.emplace(Bare(copy), Bare(name.substr(0, name.find('$'))));
    } else {
      tied_patterns.push_back(AtWordStart(std::string(Bare(copy))));
    }
  }
  for (const Json& pattern : fact("unsaved")) unsaved.push_back(AtWordStart(pattern));
  for (const Json& pattern : fact("ignored")) ignored.push_back(AtWordStart(pattern));
  // Older versions of transformers saved these buffers for many models.
  for (const char* pattern : {R"(rotary_emb\.inv_freq$)", "position_ids$", "masked_bias$"})
    ignored.push_back(AtWordStart(pattern));

  std::set<size_t> taken;
  for (const Json& scoped : fact("spelling")) {
    taken.insert(scoped[1].get<size_t>());
    const auto scope = scoped[0].is_null() ? std::nullopt : std::optional<std::string>(scoped[0]);
    for (const Json& rule : NamesTable().at("spellings").at(scoped[1].get<size_t>()))
      spelling.push_back(ParseSpellingRule(rule, scope));
  }
  // A nested model may be of another type than the default, such as one with experts, so the
  // renamings of each nested type apply too.
  std::set<std::string> nested;
  for (const auto& [key, value] : config.values) AddNestedTypes(value, nested);
  is_composite = !nested.empty();
  for (const std::string& type : nested) {
    const Json* scopes = FindFact("spelling", "", type);
    for (const Json& scoped : scopes != nullptr ? *scopes : Json()) {
      if (!taken.insert(scoped[1].get<size_t>()).second) continue;
      for (const Json& rule : NamesTable().at("spellings").at(scoped[1].get<size_t>()))
        spelling.push_back(ParseSpellingRule(rule, std::nullopt));
    }
  }
  for (const auto& [from, to] : {std::pair{R"(LayerNorm\.gamma$)", "LayerNorm.weight"},
                                 {R"(LayerNorm\.beta$)", "LayerNorm.bias"},
                                 {R"(\.weight_g$)", ".parametrizations.weight.original0"},
                                 {R"(\.weight_v$)", ".parametrizations.weight.original1"}}) {
    spelling.push_back({.from = {NamePattern(from)}, .to = {to}});
  }
}

std::string_view LibraryNames::Bare(std::string_view name) const {
  const size_t size = base_prefix.size();
  const bool has_prefix = size > 0 && name.starts_with(base_prefix) && name.substr(size, 1) == ".";
  return has_prefix ? name.substr(size + 1) : name;
}

bool LibraryNames::IsInHead(const std::string& name) const {
  return std::ranges::count(head, name.substr(0, name.find('.'))) > 0;
}

std::string ArchitectureOf(const ModelConfig& config) {
  const Value::Items& classes = ItemsOf(config.Find("architectures"));
  return classes.empty() ? "" : StringOf(classes.data()).value_or("");
}

}  // namespace shardkeep
