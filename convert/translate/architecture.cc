#include "convert/translate/architecture.h"

#include <algorithm>
#include <optional>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"

namespace shardkeep {
namespace {

std::vector<std::string> StringsIn(const Value& list) {
  std::vector<std::string> strings;
  if (!IsSequence(list)) return strings;
  for (const Value& item : list.items()) strings.push_back(StringOf(&item).value_or(""));
  return strings;
}

// Returns a clause about the first requirement that `variables` do not meet, or nothing if they
// meet all. It names the settings at fault with their values, and the line that refuses them.
std::optional<std::string> FirstUnmet(const std::vector<Requirement>& requirements,
                                      const Variables& variables) {
  for (const auto& [condition, origin] : requirements) {
    if (Holds(condition, variables)) continue;
    const std::string settings = DescribeNames(condition, variables);
    return fmt::format("{} refuses {}", Printable(origin),
                       settings.empty() ? "every model" : "a model in which " + settings);
  }
  return std::nullopt;
}

// Returns a clause that says why `translation` cannot express a model with these arguments, or
// nothing if it can.
std::optional<std::string> Obstacle(const Translation& translation, const Variables& args) {
  const Translation& common = MegatronRules().megatron;
  std::vector<std::string> changed;
  for (const auto& [name, neutral] : common.neutral) {
    const Value value = Evaluate(name, args);
    if (IsNeutral(name, value) || std::ranges::count(translation.understands, name) > 0) continue;
    changed.push_back(name);
  }
  if (!changed.empty())
    return DescribeValues(changed, args) + ", which changes what the model computes";
  const Variables variables = WithDerived(args, translation);
  if (auto unmet = FirstUnmet(translation.args_must, variables)) return unmet;
  return FirstUnmet(common.args_must, variables);
}

bool IsMeantFor(const Rules& rules, const Variables& args) {
  const Translation& translation = rules.megatron;
  return !translation.when.empty() && Holds(translation.when, WithDerived(args, translation));
}

void RequireTranslation(const Rules& rules, const std::string& path) {
  if (!rules.megatron.weights.empty()) return;
  Fail(ErrorKind::kInvalidArgument, {{"To give one", {Set(Option::kRules)}}},
       "{}: the {} rules do not say what Megatron calls the weights. That takes a rule file with "
       "[[megatron.weights]], as docs/rules.md describes.",
       path, Quoted(rules.name));
}

// Returns the configuration that `args` describe. Arguments are compared in this form, so that it
// does not matter how they spell a value.
Variables AsConfig(const Rules& rules, const Variables& args) {
  return EvaluateAll(rules.megatron.config, WithDerived(args, rules.megatron));
}

// Returns the first key on which the configurations `a` and `b` differ, if any.
std::optional<std::string> FirstDifference(const Variables& a, const Variables& b) {
  for (const auto& [key, value] : a) {
    if (!AreEqual(value, b.at(key))) return key;
  }
  return std::nullopt;
}

// Returns each set of arguments that the job may really have used: first `args` as stored, and then
// `args` with each combination of the doubtful ones ignored.
std::vector<Variables> ReadingsOf(const Variables& args) {
  std::vector<Variables> readings = {args};
  if (!AreFromCommandLine(args)) return readings;
  for (const auto& [name, ignored] : EvaluateAll(MegatronRules().megatron.doubtful, args)) {
    if (AreEqual(ignored, Evaluate(name, args))) continue;
    for (size_t i = 0, count = readings.size(); i < count; ++i) {
      readings.push_back(readings[i]);
      readings.back()[name] = ignored;
    }
  }
  return readings;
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

const Rules* RulesThatFit(const Variables& args) {
  const auto found = std::ranges::find_if(BuiltinRules(), [&](const Rules& rules) {
    return IsMeantFor(rules, args) && !Obstacle(rules.megatron, args);
  });
  return found != BuiltinRules().end() ? &*found : nullptr;
}

const Rules& ChooseRules(const Variables& args, const std::string& path) {
  if (const Rules* rules = RulesThatFit(args)) return *rules;
  for (const Rules& rules : BuiltinRules()) {
    if (IsMeantFor(rules, args)) CheckArgs(rules, args, path);
  }
  Fail(ErrorKind::kUnsupported, {{"To give one", {Set(Option::kRules)}}},
       "{}: no built-in architecture has these stored arguments. It takes a rule file to translate "
       "them.",
       path);
}

void CheckArgs(const Rules& rules, const Variables& args, const std::string& path) {
  RequireTranslation(rules, path);
  const std::optional<std::string> obstacle = Obstacle(rules.megatron, args);
  if (!obstacle) return;
  Fail(ErrorKind::kUnsupported,
       {{"To give a rule file that can express it", {Set(Option::kRules)}}},
       "{}: the {} rules cannot express this model: {}. Convert to a format that keeps the names.",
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
           {{"To give a rule file that has such arguments", {Set(Option::kRules)}}},
           "{}: the {} rules have no Megatron arguments for this config.json: {}. Convert to a "
           "format that keeps the names.",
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

void CheckModelType(const Rules& rules, const ModelConfig& config, const std::string& path) {
  RequireTranslation(rules, path);
  if (std::ranges::count(rules.model_types, AsciiLower(config.model_type)) > 0) return;
  Fail(ErrorKind::kUnsupported, {{"To give one", {Set(Option::kRules)}}},
       "{}: config.json has {}, which the {} rules do not list, so it may have settings that they "
       "do not know. It takes a rule file that is written for it and lists it under model_types.",
       path,
       config.model_type.empty() ? "no model_type" : "the model_type " + Quoted(config.model_type),
       Quoted(rules.name));
}

void CheckNotInDoubt(const Rules& rules, const Variables& args, const std::string& path) {
  const Variables stored = AsConfig(rules, args);
  for (const Variables& reading : ReadingsOf(args)) {
    const Variables other = AsConfig(rules, reading);
    const std::optional<std::string> key = FirstDifference(stored, other);
    if (!key) continue;
    Fail(ErrorKind::kInvalidArgument, {{"To give one", {Set(Option::kConfig)}}},
         "{}: {} is {} by the stored arguments, but {} if the job's model builder ignored the "
         "argument {}, as Megatron-LM's own can. Only a config.json with the value that the job "
         "used can settle that.",
         path, Printable(*key), FormatValue(stored.at(*key), 200), FormatValue(other.at(*key), 200),
         FirstDifference(args, reading).value_or(*key));
  }
}

Variables ReadingThatAgrees(const Rules& rules, const Variables& stored,
                            const Variables& configured, const std::string& path) {
  const Variables given = AsConfig(rules, configured);
  for (const Variables& reading : ReadingsOf(stored)) {
    if (!FirstDifference(AsConfig(rules, reading), given)) return reading;
  }
  const Variables own = AsConfig(rules, stored);
  const std::string key = FirstDifference(own, given).value_or("");
  Fail(ErrorKind::kInvalidArgument, {{"To give its own", {Set(Option::kConfig)}}},
       "{}: {} is {} by config.json, but {} by {}. Give this model's own configuration, or none, "
       "to have one built.",
       path, Printable(key), FormatValue(given.at(key), 200), FormatValue(own.at(key), 200),
       OriginOf(stored));
}

}  // namespace shardkeep
