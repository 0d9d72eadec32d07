#include "train/config/settings.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include <toml++/toml.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"

namespace shardkeep::train {
namespace {

using Kind = Value::Kind;

Value ValueOf(const toml::node& node) {
  if (const auto* flag = node.as_boolean()) return flag->get();
  if (const auto* integer = node.as_integer()) return integer->get();
  if (const auto* number = node.as_floating_point()) return number->get();
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* array = node.as_array()) {
    Value::Items items;
    for (const toml::node& item : *array) items.push_back(ValueOf(item));
    return Value::List(std::move(items));
  }
  if (!node.is_table()) return Value::Tagged("date or time", {});
  Value::Entries entries;
  for (const auto& [key, item] : *node.as_table()) {
    entries.emplace_back(std::string(key.str()), ValueOf(item));
  }
  return Value::Dict(std::move(entries));
}

void Flatten(const toml::table& table, const std::string& prefix, const std::string& path,
             std::vector<Setting>& settings) {
  for (const auto& [key, node] : table) {
    const std::string name = prefix + std::string(key.str());
    if (node.is_table()) {
      Flatten(*node.as_table(), name + ".", path, settings);
    } else {
      settings.push_back(
          {name, fmt::format("{}:{}", path, node.source().begin.line), ValueOf(node)});
    }
  }
}

Setting ParseChange(const std::string& change, const std::string& origin) {
  const size_t equals = change.find('=');
  if (equals == std::string::npos || !IsUtf8(change)) {
    Fail(ErrorKind::kInvalidArgument, "{} {}: write it as KEY=VALUE, like train.steps=100.", origin,
         Quoted(change));
  }
  const std::string text = change.substr(equals + 1);
  Setting setting{std::string(Trimmed(change.substr(0, equals))), origin, text, text};
  try {
    // People write .5, but TOML accepts only 0.5.
    const toml::table parsed = toml::parse((text.starts_with('.') ? "value=0" : "value=") + text);
    setting.value = ValueOf(*parsed.get("value"));
  } catch (const toml::parse_error&) {
    return setting;
  }
  return setting;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + (letter != b[j])});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

// Returns our name for a key that other trainers call `name`, or else `name` itself.
std::string UsualName(const std::string& name) {
  const std::map<std::string, std::string> names = {{"learning_rate", "lr"},
                                                    {"max_steps", "steps"},
                                                    {"batch_size", "global_batch"},
                                                    {"grad_clip", "max_grad_norm"},
                                                    {"clip", "max_grad_norm"},
                                                    {"clip_grad", "max_grad_norm"},
                                                    {"seq_length", "seq_len"},
                                                    {"block_size", "seq_len"},
                                                    {"warmup", "warmup_steps"},
                                                    {"tp", "layout"},
                                                    {"pp", "layout"},
                                                    {"dp", "layout"}};
  return names.contains(name) ? names.at(name) : name;
}

}  // namespace

void Setting::FailExpected(std::string_view expected) const {
  Fail(ErrorKind::kInvalidArgument, "{}: {} is {}, but must be {}.", origin, key,
       FormatValue(value), expected);
}

void Setting::FailUnknown(std::span<const std::string> keys) const {
  const auto name_of = [](const std::string& full) { return full.substr(full.rfind('.') + 1); };
  const std::string lower = AsciiLower(key);
  // The right name in the wrong section counts as nearer than any misspelling.
  const std::string& nearest = *std::ranges::min_element(keys, {}, [&](const std::string& known) {
    return std::pair(name_of(known) != UsualName(name_of(lower)), EditDistance(lower, known));
  });
  Fail(ErrorKind::kInvalidArgument,
       "{}: there is no key {}. The nearest is {}; docs/training.md lists them all.", origin,
       Quoted(key), Quoted(nearest));
}

std::string Setting::Text() const {
  if (value.kind() == Kind::kString) return value.AsString();
  if (!typed) FailExpected("a string in quotes");
  return *typed;
}

bool Setting::Flag() const {
  if (value.kind() != Kind::kBool) FailExpected("true or false");
  return value.AsBool();
}

int64_t Setting::Integer(int64_t least, int64_t most) const {
  std::optional<int64_t> integer;
  if (value.kind() == Kind::kInt) integer = value.AsInt();
  if (value.kind() == Kind::kFloat && std::abs(value.AsFloat()) < 1e18 &&
      value.AsFloat() == std::floor(value.AsFloat())) {
    integer = static_cast<int64_t>(value.AsFloat());
  }
  if (!integer || *integer < least) FailExpected(fmt::format("a whole number, at least {}", least));
  if (*integer > most) FailExpected(fmt::format("at most {}", most));
  return *integer;
}

double Setting::Number(double limit) const {
  double number = -1;
  if (value.kind() == Kind::kInt) number = static_cast<double>(value.AsInt());
  if (value.kind() == Kind::kFloat) number = value.AsFloat();
  if (!(number >= 0)) FailExpected("a number that is not negative");
  // Training computes in FP32, where a number just below the limit may round up to it.
  if (number >= limit || static_cast<float>(number) >= limit) {
    FailExpected(fmt::format("less than {:g}", limit));
  }
  return number;
}

std::vector<Setting> Setting::Items() const {
  if (value.kind() != Kind::kList) FailExpected("a list in square brackets");
  std::vector<Setting> items;
  for (const Value& item : value.items()) items.push_back({key, origin, item});
  return items;
}

std::vector<Setting> Setting::Fields() const {
  if (value.kind() != Kind::kDict) FailExpected("a table");
  std::vector<Setting> fields;
  for (const auto& [name, field] : value.entries()) {
    fields.push_back({key + "." + name.AsString(), origin, field});
  }
  return fields;
}

std::string Setting::OneOf(std::span<const std::string> names) const {
  std::string name = AsciiLower(Trimmed(Text()));
  if (std::ranges::count(names, name) > 0) return name;
  std::string list;
  for (const std::string& choice : names) {
    list += (list.empty() ? "" : &choice == &names.back() ? " or " : ", ") + Quoted(choice);
  }
  FailExpected(list);
}

std::vector<Setting> ParseSettings(std::string_view text, const std::string& path,
                                   std::span<const std::string> changes,
                                   const std::string& changes_origin) {
  std::vector<Setting> settings;
  try {
    Flatten(toml::parse(text, path), "", path, settings);
  } catch (const toml::parse_error& error) {
    Fail(ErrorKind::kInvalidArgument, "{}:{}: this is not valid TOML. {}.{}", path,
         error.source().begin.line, Printable(AsClause(error.description())),
         IsUtf8(text) ? "" : " Save the file as UTF-8.");
  }
  for (const std::string& change : changes) {
    Setting setting = ParseChange(change, changes_origin);
    std::erase_if(settings, [&](const Setting& old) { return old.key == setting.key; });
    settings.push_back(std::move(setting));
  }
  return settings;
}

}  // namespace shardkeep::train
