#include "convert/translate/architecture.h"

#include <algorithm>
#include <optional>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/pickle/python.h"

namespace shardkeep {
namespace {

std::vector<std::string> StringsIn(const Value& list) {
  std::vector<std::string> strings;
  if (!IsSequence(list)) return strings;
  for (const Value& item : list.items()) strings.push_back(StringOf(&item).value_or(""));
  return strings;
}

// A rule file may break a long condition over several lines.
std::string OnOneLine(std::string text) {
  std::ranges::replace(text, '\n', ' ');
  const auto rest = std::ranges::unique(text, [](char a, char b) { return a == ' ' && b == ' '; });
  text.erase(rest.begin(), rest.end());
  return text;
}

std::optional<std::string> FirstUnmet(const std::vector<std::string>& conditions,
                                      const Variables& variables) {
  for (const std::string& condition : conditions) {
    if (Holds(condition, variables)) continue;
    return fmt::format("they need `{}`, but {}", Printable(OnOneLine(condition)),
                       DescribeNames(condition, variables));
  }
  return std::nullopt;
}

std::optional<std::string> Obstacle(const Translation& translation, const Variables& args) {
  const Translation& common = MegatronRules().megatron;
  for (const auto& [name, neutral] : common.neutral) {
    const Value value = Evaluate(name, args);
    if (value.kind() == Value::Kind::kNull || AreEqual(value, Evaluate(neutral, {})) ||
        std::ranges::count(translation.understands, name) > 0) {
      continue;
    }
    return fmt::format("the argument {} is {}, which changes what the model computes", name,
                       FormatValue(value));
  }
  const Variables variables = WithDerived(args, translation);
  if (auto unmet = FirstUnmet(translation.args_must, variables)) return unmet;
  return FirstUnmet(common.args_must, variables);
}

void RequireTranslation(const Rules& rules, const std::string& path) {
  if (!rules.megatron.weights.empty()) return;
  Fail(ErrorKind::kInvalidArgument,
       "{}: the {} rules do not say what Megatron calls the weights. Give a rule file with "
       "[[megatron.weights]], as docs/rules.md describes.",
       path, Quoted(rules.name));
}

}  // namespace

Spelling Spelling::In(const Variables& args) {
  const auto field = [&](std::string_view name) {
    return Evaluate(fmt::format("{}['{}']", kArgument, name), args);
  };
  return {.has_base_prefix = field("base_prefix") != Value(false),
          .head_differs = IsTrue(field("head_differs")),
          .names = StringsIn(field("names")),
          .copies = StringsIn(field("copies"))};
}

Value Spelling::ToValue() const {
  return Value::Dict({{"base_prefix", has_base_prefix},
                      {"head_differs", head_differs},
                      {"names", Value::List({names.begin(), names.end()})},
                      {"copies", Value::List({copies.begin(), copies.end()})}});
}

std::string Spelling::Of(const std::string& name, const Rules& rules) const {
  const std::string prefix = rules.base_prefix + ".";
  return !has_base_prefix && name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

const Rules& ChooseRules(const Variables& args, const std::string& path) {
  const Rules* closest = nullptr;
  for (const Rules& rules : BuiltinRules()) {
    const Translation& translation = rules.megatron;
    if (translation.when.empty() || !Holds(translation.when, WithDerived(args, translation)))
      continue;
    if (!Obstacle(translation, args)) return rules;
    if (closest == nullptr) closest = &rules;
  }
  if (closest != nullptr) CheckArgs(*closest, args, path);
  Fail(ErrorKind::kUnsupported,
       "{}: no built-in architecture has these stored arguments. Give a rule file with --rules.",
       path);
}

void CheckArgs(const Rules& rules, const Variables& args, const std::string& path) {
  RequireTranslation(rules, path);
  const std::optional<std::string> obstacle = Obstacle(rules.megatron, args);
  if (!obstacle) return;
  Fail(ErrorKind::kUnsupported,
       "{}: the {} rules cannot express this model: {}. Give a rule file that can with --rules, or "
       "convert to a format that keeps the names.",
       path, Quoted(rules.name), *obstacle);
}

Variables ArgsFromConfig(const Rules& rules, const ModelConfig& config, const Spelling& spelling,
                         const std::string& path) {
  RequireTranslation(rules, path);
  Variables variables = config.values;
  Value::Items keys;
  for (const auto& [key, value] : config.values) keys.emplace_back(key);
  variables["keys"] = Value::List(std::move(keys));
  variables["head_differs"] = spelling.head_differs;
  for (const Translation* translation : {&MegatronRules().megatron, &rules.megatron}) {
    for (const auto& [name, value] : EvaluateAll(translation->derived_from_config, variables))
      variables[name] = value;
    if (const std::optional<std::string> unmet = FirstUnmet(translation->config_must, variables)) {
      Fail(ErrorKind::kUnsupported,
           "{}: the {} rules have no Megatron arguments for this config.json: {}. Give a rule file "
           "that has with --rules, or convert to a format that keeps the names.",
           path, Quoted(rules.name), *unmet);
    }
  }
  return EvaluateAll(rules.megatron.args, variables);
}

Variables ConfigFromArgs(const Rules& rules, const Variables& args) {
  const Variables variables = WithDerived(args, rules.megatron);
  Variables config = EvaluateAll(rules.megatron.config, variables);
  config.merge(EvaluateAll(rules.megatron.hints, variables));
  std::erase_if(config,
                [](const auto& entry) { return entry.second.kind() == Value::Kind::kNull; });
  return config;
}

void CheckSameModel(const Rules& rules, const Variables& stored, const Variables& configured,
                    const std::string& path) {
  // Both take the same way, so that it does not matter how either side spells a value.
  const auto as_config = [&](const Variables& args) {
    return EvaluateAll(rules.megatron.config, WithDerived(args, rules.megatron));
  };
  const Variables given = as_config(configured);
  for (const auto& [key, value] : as_config(stored)) {
    if (AreEqual(value, given.at(key))) continue;
    Fail(ErrorKind::kInvalidArgument,
         "{}: {} is {} by config.json, but {} by the stored arguments. Give this model's "
         "configuration with --config, or none, to have one built.",
         path, Printable(key), FormatValue(given.at(key)), FormatValue(value));
  }
}

}  // namespace shardkeep
