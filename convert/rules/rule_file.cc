// Reads rule files. Unknown keys are errors, so that a slip cannot pass for a default.
#include <algorithm>
#include <initializer_list>

#include <toml++/toml.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/limits.h"
#include "convert/names.h"
#include "convert/rules/rules.h"

namespace shardkeep {
namespace {

[[noreturn]] void Refuse(const toml::source_region& where, std::string_view problem) {
  Fail(ErrorKind::kInvalidArgument, "{}:{}: {}. docs/rules.md describes rule files.",
       where.path ? *where.path : "rules", where.begin.line, Printable(problem));
}

// A table with only the given keys.
class Section {
 public:
  Section(const toml::node& node, std::initializer_list<std::string_view> keys)
      : table_(node.as_table()) {
    if (table_ == nullptr) Refuse(node.source(), "expected a table");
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
  const Section section(node, {"names", "head", "stage", "tp", "ep"});
  TensorRule rule{.names = Patterns(section.Required("names")), .is_head = section.Flag("head")};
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

}  // namespace

Rules ParseRules(std::string_view text, const std::string& origin) {
  toml::table root;
  try {
    root = toml::parse(text, origin);
  } catch (const toml::parse_error& error) {
    Refuse(error.source(), error.description());
  }
  const Section section(root, {"name", "model_types", "base_prefix", "sizes", "tensors"});
  Rules rules{.name = section.Get<std::string>("name", origin, "a string"),
              .base_prefix = section.Text("base_prefix")};
  if (const toml::node* types = section.Find("model_types")) rules.model_types = Strings(*types);
  if (const toml::node* sizes = section.Find("sizes")) {
    if (!sizes->is_table()) Refuse(sizes->source(), "expected a table");
    for (const auto& [size, keys] : *sizes->as_table())
      rules.sizes[std::string(size.str())] = Strings(keys);
  }
  const toml::node& tensors = section.Required("tensors");
  if (!tensors.is_array()) Refuse(tensors.source(), "expected [[tensors]] sections");
  for (const toml::node& node : *tensors.as_array())
    rules.tensors.push_back(ParseTensorRule(node, rules));
  return rules;
}

}  // namespace shardkeep
