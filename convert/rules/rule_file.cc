// Reads rule files. Unknown keys are errors, so that a typing mistake cannot pass for a default.
#include <algorithm>
#include <initializer_list>
#include <utility>

#include <toml++/toml.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "convert/containers/tensor_names.h"
#include "convert/rules/expression.h"
#include "convert/rules/rules.h"

namespace shardkeep {
namespace {

std::string FileAndLine(const toml::source_region& where) {
  return fmt::format("{}:{}", where.path ? *where.path : "rules", where.begin.line);
}

[[noreturn]] void Refuse(const toml::source_region& where, std::string_view problem) {
  Fail(ErrorKind::kInvalidArgument, "{}: {}. docs/rules.md describes rule files.",
       FileAndLine(where), Printable(problem));
}

const toml::table& TableOf(const toml::node& node) {
  if (!node.is_table()) Refuse(node.source(), "expected a table");
  return *node.as_table();
}

std::string CheckedExpression(std::string text, const toml::node& node) {
  try {
    Evaluate(text, {});
  } catch (const Error& error) {
    Refuse(node.source(), error.message());
  }
  return text;
}

std::string ExpressionOf(const toml::node& node) {
  if (const auto flag = node.value_exact<bool>()) return *flag ? "True" : "False";
  if (const auto number = node.value_exact<int64_t>())
    return CheckedExpression(std::to_string(*number), node);
  if (const auto text = node.value_exact<std::string>()) return CheckedExpression(*text, node);
  Refuse(node.source(), "expected an expression in a string, a whole number, true or false");
}

// A TOML table that may have only the given keys.
class Section {
 public:
  Section(const toml::node& node, std::initializer_list<std::string_view> keys)
      : table_(&TableOf(node)) {
    for (const auto& [key, value] : *table_) {
      if (std::ranges::find(keys, key.str()) == keys.end()) {
        Refuse(value.source(), "unknown key " + Quoted(key.str()));
      }
    }
  }

  const toml::node* Find(std::string_view key) const { return table_->get(key); }

  const toml::node& Required(std::string_view key) const {
    if (Find(key) == nullptr) Refuse(table_->source(), Quoted(key) + " is missing");
    return *Find(key);
  }

  template <typename T>
  T Get(std::string_view key, T fallback, std::string_view expected) const {
    if (Find(key) == nullptr) return fallback;
    if (const std::optional<T> value = Find(key)->value_exact<T>()) return *value;
    Refuse(Find(key)->source(), fmt::format("{} must be {}", Quoted(key), expected));
  }

  std::string Text(std::string_view key) const { return Get<std::string>(key, "", "a string"); }
  bool Flag(std::string_view key) const { return Get(key, false, "true or false"); }

  int64_t Number(std::string_view key, int64_t least, int64_t most) const {
    const std::string expected = fmt::format("a whole number from {} to {}", least, most);
    const int64_t value = Get(key, least, expected);
    if (value < least || value > most) {
      Refuse(Find(key)->source(), fmt::format("{} must be {}", Quoted(key), expected));
    }
    return value;
  }

  std::string Expression(std::string_view key, const std::string& fallback) const {
    return Find(key) != nullptr ? ExpressionOf(*Find(key)) : fallback;
  }

  // Returns the result of `parse` for each item of the list at `key`, or an empty list if the key
  // is absent.
  template <typename Parser>
  auto Each(std::string_view key, Parser parse) const {
    std::vector<decltype(parse(*table_))> items;
    if (Find(key) == nullptr) return items;
    if (!Find(key)->is_array()) Refuse(Find(key)->source(), Quoted(key) + " must be a list");
    for (const toml::node& item : *Find(key)->as_array()) items.push_back(parse(item));
    return items;
  }

  int Dimension() const {
    Required("dim");
    return static_cast<int>(Number("dim", 0, kMaxDimensions - 1));
  }

 private:
  const toml::table* table_;
};

std::vector<std::string> Strings(const toml::node& node) {
  const toml::array* array = node.as_array();
  if (array == nullptr || !array->is_homogeneous<std::string>()) {
    Refuse(node.source(), "expected a list of strings");
  }
  std::vector<std::string> strings;
  for (const toml::node& item : *array) strings.push_back(item.value_or(std::string()));
  return strings;
}

std::vector<std::string> Patterns(const toml::node& node) {
  std::vector<std::string> patterns = Strings(node);
  for (const std::string& pattern : patterns) {
    for (const std::string_view part : NameComponents(pattern)) {
      if (part.find('{') != std::string_view::npos && part != "{layer}" && part != "{expert}") {
        Refuse(node.source(), Quoted(part) + " is neither {layer} nor {expert}");
      }
    }
  }
  return patterns;
}

TensorRule ParseTensorRule(const toml::node& node, const Rules& rules) {
  const Section section(node, {"names", "head", "stage", "tp", "ep", "when"});
  TensorRule rule{.names = Patterns(section.Required("names")),
                  .is_head = section.Flag("head"),
                  .when = section.Expression("when", "")};
  if (section.Text("stage") == "last") {
    rule.stage = TensorRule::Stage::kLast;
  } else if (section.Find("stage") != nullptr && section.Text("stage") != "first") {
    Refuse(section.Required("stage").source(), R"('stage' must be "first" or "last")");
  }
  if (const toml::node* tp = section.Find("tp")) {
    const Section split(*tp, {"dim", "parts", "unit", "shared"});
    rule.tp = {split.Dimension(), split.Number("parts", 1, 1024), split.Text("unit"),
               split.Flag("shared")};
    if (!rule.tp->unit.empty() && !rules.sizes.contains(rule.tp->unit)) {
      Refuse(tp->source(), Quoted(rule.tp->unit) + " is not listed under [sizes]");
    }
  }
  if (const toml::node* ep = section.Find("ep"))
    rule.expert_dim = Section(*ep, {"dim"}).Dimension();
  return rule;
}

// Puts a file's `own` entries first, so that they take precedence over those of the file that it
// extends.
template <typename T>
void Prepend(std::vector<T>& inherited, const std::vector<T>& own) {
  inherited.insert(inherited.begin(), own.begin(), own.end());
}

void Assign(Assignments& assignments, const toml::node* table) {
  if (table == nullptr) return;
  for (const auto& [name, value] : TableOf(*table))
    assignments[std::string(name.str())] = ExpressionOf(value);
}

WeightRule BiasOf(WeightRule rule, const std::string& condition, const toml::node& node) {
  constexpr std::string_view kWeight = "weight";
  for (std::vector<std::string>* names : {&rule.names, &rule.hf}) {
    for (std::string& name : *names) {
      if (!name.ends_with(kWeight))
        Refuse(node.source(), "'bias' needs names that end in 'weight'");
      name.replace(name.size() - kWeight.size(), kWeight.size(), "bias");
    }
  }
  rule.when = fmt::format("({}) and ({})", rule.when, condition);
  rule.tied.clear();
  rule.columns.clear();
  rule.is_transposed = false;
  return rule;
}

// Returns the rule for a weight, followed by one for its bias if it may have one.
std::vector<WeightRule> ParseWeightRules(const toml::node& node) {
  const Section section(node, {"names", "hf", "tied", "when", "bias", "layers", "rows", "columns",
                               "groups", "transposed", "padded", "rotary_parts"});
  WeightRule rule{.names = Patterns(section.Required("names")),
                  .when = section.Expression("when", "True"),
                  .layers = section.Expression("layers", "num_layers"),
                  .rows = section.Each("rows", ExpressionOf),
                  .columns = section.Expression("columns", ""),
                  .groups = section.Expression("groups", "1"),
                  .is_transposed = section.Flag("transposed"),
                  .is_padded = section.Flag("padded")};
  rule.rotary_parts = section.Number("rotary_parts", 0, std::ssize(rule.rows));
  if (const toml::node* hf = section.Find("hf")) rule.hf = Patterns(*hf);
  if (const toml::node* tied = section.Find("tied")) rule.tied = Strings(*tied);
  const auto require = [&](bool holds, std::string_view problem) {
    if (!holds) Refuse(node.source(), problem);
  };
  require(!rule.rows.empty(), "'rows' is missing");
  require(rule.hf.size() <= 1 || rule.hf.size() == rule.rows.size(),
          "'hf' needs one name, or one for each of 'rows'");
  require(!rule.is_transposed || !rule.columns.empty(), "'transposed' needs 'columns'");
  require(!rule.is_padded || (rule.rows.size() == 1 && rule.groups == "1"),
          "'padded' needs one part, and no groups");
  require(!rule.hf.empty() || rule.columns.empty(), "only a vector can do without 'hf'");
  require(rule.tied.empty() || (rule.hf.size() == 1 && rule.hf[0].find('{') == std::string::npos),
          "'tied' needs one name in 'hf', without numbers");
  if (section.Find("bias") == nullptr) return {rule};
  return {rule, BiasOf(rule, section.Expression("bias", ""), node)};
}

// Returns the condition and the text of an entry of [[megatron.warnings]].
std::pair<std::string, std::string> ParseNeed(const toml::node& node) {
  const Section section(node, {"when", "text"});
  section.Required("text");
  return {section.Expression("when", "True"), section.Text("text")};
}

Requirement ParseRequirement(const toml::node& node) {
  return {ExpressionOf(node), FileAndLine(node.source())};
}

SettingsClasses ParseSettingsClasses(const toml::node& node) {
  const Section section(node, {"names", "stated"});
  SettingsClasses classes{.names = Strings(section.Required("names"))};
  if (const toml::node* stated = section.Find("stated")) classes.stated = Strings(*stated);
  return classes;
}

void ParseTranslation(const toml::node& node, Translation& into) {
  const Section section(
      node, {"when", "understands", "args_must", "config_must", "carried", "args", "config",
             "hints", "warnings", "classes", "weights", "derived", "derived_from_config", "neutral",
             "doubtful", "from_settings", "compared", "flags"});
  into.when = section.Expression("when", into.when);
  if (const toml::node* names = section.Find("understands"))
    Prepend(into.understands, Strings(*names));
  if (const toml::node* names = section.Find("carried")) Prepend(into.carried, Patterns(*names));
  Prepend(into.args_must, section.Each("args_must", ParseRequirement));
  Prepend(into.config_must, section.Each("config_must", ParseRequirement));
  Assign(into.args, section.Find("args"));
  Assign(into.config, section.Find("config"));
  Assign(into.hints, section.Find("hints"));
  Assign(into.derived, section.Find("derived"));
  Assign(into.derived_from_config, section.Find("derived_from_config"));
  Assign(into.neutral, section.Find("neutral"));
  Assign(into.doubtful, section.Find("doubtful"));
  Assign(into.from_settings, section.Find("from_settings"));
  Assign(into.flags, section.Find("flags"));
  Prepend(into.compared, section.Each("compared", ExpressionOf));
  Prepend(into.classes, section.Each("classes", ParseSettingsClasses));
  for (const auto& [condition, text] : section.Each("warnings", ParseNeed))
    into.needs[condition] = text;
  std::vector<WeightRule> weights;
  for (const std::vector<WeightRule>& rules : section.Each("weights", ParseWeightRules))
    weights.insert(weights.end(), rules.begin(), rules.end());
  Prepend(into.weights, weights);
}

ExpectedWeight ParseExpectedWeight(const toml::node& node) {
  const Section section(node, {"names", "shape", "when", "optional", "layers", "head"});
  section.Required("shape");
  return {.names = Patterns(section.Required("names")),
          .shape = section.Each("shape", ExpressionOf),
          .when = section.Expression("when", "True"),
          .optional = section.Expression("optional", "False"),
          .layers = section.Expression("layers", "layers"),
          .is_head = section.Flag("head")};
}

void ParseExpected(const toml::node& node, ExpectedWeights& into) {
  const Section section(node, {"when", "classes", "sizes", "weights"});
  into.when = section.Expression("when", into.when);
  if (const toml::node* classes = section.Find("classes")) into.classes = Strings(*classes);
  Assign(into.sizes, section.Find("sizes"));
  Prepend(into.weights, section.Each("weights", ParseExpectedWeight));
}

Rules Inherited(const Section& section) {
  if (section.Find("extends") == nullptr) return {};
  const auto file = BuiltinRuleFiles().find(section.Text("extends") + ".toml");
  if (file == BuiltinRuleFiles().end())
    Refuse(section.Required("extends").source(), "'extends' must name built-in rules");
  return ParseRules(file->second, file->first);
}

}  // namespace

Rules ParseRules(std::string_view text, const std::string& origin) {
  toml::table root;
  try {
    root = toml::parse(text, origin);
  } catch (const toml::parse_error& error) {
    Refuse(error.source(), error.description());
  }
  const Section section(root, {"name", "extends", "model_types", "base_prefix", "stacks", "sizes",
                               "tensors", "expected", "megatron"});
  Rules rules = Inherited(section);
  rules.name = section.Get<std::string>("name", origin, "a string");
  rules.base_prefix = section.Get("base_prefix", rules.base_prefix, "a string");
  rules.stacks = section.Get("stacks", rules.stacks, "true or false");
  if (const toml::node* types = section.Find("model_types")) rules.model_types = Strings(*types);
  if (const toml::node* sizes = section.Find("sizes")) {
    for (const auto& [size, keys] : TableOf(*sizes))
      rules.sizes[std::string(size.str())] = Strings(keys);
  }
  if (section.Find("extends") == nullptr) section.Required("tensors");
  Prepend(rules.tensors, section.Each("tensors", [&](const toml::node& node) {
    return ParseTensorRule(node, rules);
  }));
  // A file without [expected] does not inherit it, since its model may have other weights than the
  // one that it extends.
  if (const toml::node* expected = section.Find("expected")) {
    ParseExpected(*expected, rules.expected);
  } else {
    rules.expected = {};
  }
  if (const toml::node* megatron = section.Find("megatron"))
    ParseTranslation(*megatron, rules.megatron);
  return rules;
}

}  // namespace shardkeep
