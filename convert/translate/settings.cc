#include "convert/translate/settings.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/model/naming.h"
#include "convert/transform/derivation.h"
#include "convert/translate/arguments.h"
#include "convert/translate/settings_file.h"

namespace shardkeep {
namespace {

// Returns the YAML files of `source` that describe a model. If `source` has stored arguments, a
// file without a model section may be about something else, and is skipped. Otherwise it is an
// error.
std::vector<SettingsFile> SettingsThatApply(const Source& source) {
  const std::optional<Variables> args = ReadArgs(source);
  std::vector<SettingsFile> files = ReadSettingsFiles(source);
  std::erase_if(files, [&](const SettingsFile& file) {
    if (!file.model.empty() || args) return file.model.empty();
    Fail(ErrorKind::kCorrupt,
         "{}: {} has no section with the model's settings, so it may be cut short. Copy it again.",
         source.path(), file.name);
  });
  return files;
}

Variables ArgsFromSettings(const SettingsFile& file) {
  Variables args = file.model;
  for (const char* name : {"use_precision_aware_optimizer", "store_param_remainders",
                           "use_distributed_optimizer", "main_params_dtype", "lr", "min_lr",
                           "weight_decay", "adam_beta1", "adam_beta2", "adam_eps"}) {
    if (file.optimizer.contains(name)) args[name] = file.optimizer.at(name);
  }
  for (const auto& [name, value] : EvaluateAll(MegatronRules().megatron.from_settings, file.model))
    args[name] = value;
  args[kSettingsArgument] = file.name;
  return args;
}

void CheckSettingsAgree(const Variables& first, const Variables& second, const std::string& path) {
  const Translation& common = MegatronRules().megatron;
  const auto refuse = [&](const std::string& expression, const Value& a, const Value& b) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: {} is {} by {}, but {} by {}. One of them belongs to another model, so copy the "
         "checkpoint again.",
         path, expression.substr(0, expression.find(' ')), FormatValue(a), OriginOf(first),
         FormatValue(b), OriginOf(second));
  };
  const Variables a = WithDerived(first);
  const Variables b = WithDerived(second);
  for (const std::string& expression : common.compared) {
    const Value x = Evaluate(expression, a);
    const Value y = Evaluate(expression, b);
    const bool both_say = x.kind() != Value::Kind::kNull && y.kind() != Value::Kind::kNull;
    if (both_say && !AreEqual(x, y)) refuse(expression, x, y);
  }
  // A YAML file holds what the model was built from, so it decides the doubtful arguments.
  const Variables ignored = EvaluateAll(common.doubtful, first);
  Assignments names = common.neutral;
  names.insert(common.doubtful.begin(), common.doubtful.end());
  for (const auto& entry : names) {
    const std::string& name = entry.first;
    if (!a.contains(name) || !b.contains(name)) continue;
    const auto agrees = [&](const Value& value) {
      return AreEqual(value, b.at(name)) || (common.neutral.contains(name) &&
                                             IsNeutral(name, value) && IsNeutral(name, b.at(name)));
    };
    const bool is_doubtful = AreFromCommandLine(first) && ignored.contains(name);
    if (!agrees(a.at(name)) && !(is_doubtful && agrees(ignored.at(name))))
      refuse(name, a.at(name), b.at(name));
  }
}

// Returns whether `settings` has any of `choices`, which are names with " or " between them.
bool IsStated(std::string_view choices, const Variables& settings) {
  constexpr std::string_view kOr = " or ";
  const size_t end = choices.find(kOr);
  return settings.contains(choices.substr(0, end)) ||
         (end != std::string_view::npos && IsStated(choices.substr(end + kOr.size()), settings));
}

void CheckClass(const std::string& name, const SettingsFile& file,
                const std::vector<SettingsClasses>& known, const std::string& path) {
  bool is_known = false;
  std::vector<std::string> missing;
  for (const SettingsClasses& classes : known) {
    if (!MatchesAnyGlob(classes.names, name)) continue;
    is_known = true;
    std::ranges::copy_if(classes.stated, std::back_inserter(missing),
                         [&](const std::string& key) { return !IsStated(key, file.model); });
  }
  if (!is_known) {
    Fail(ErrorKind::kUnsupported, {{"To give that file", {Set(Option::kRules)}}},
         "{}: the _target_ in {} is {}, a class that may compute more than its settings say. If it "
         "does not, list it under [[megatron.classes]] in a rule file.",
         path, file.name, Quoted(name));
  }
  if (missing.empty()) return;
  Fail(ErrorKind::kUnsupported,
       "{}: {} does not state {}, for which {} has defaults of its own. Add the values that the "
       "job used to that file.",
       path, file.name, QuotedList(missing), Quoted(name));
}

}  // namespace

SourcePtr WithSettingsAsArgs(SourcePtr source) {
  std::optional<Variables> args = ReadArgs(*source);
  if (args && args->contains(kSettingsArgument)) return source;
  const std::vector<SettingsFile> files = SettingsThatApply(*source);
  if (files.empty()) return source;
  for (const SettingsFile& file : files) {
    Variables merged = ArgsFromSettings(file);
    if (args) {
      CheckSettingsAgree(*args, merged, source->path());
      // Arguments that Shardkeep made from a config.json take precedence, since they also know the
      // vocabulary without its padding.
      if (args->contains(kSpellingArgument)) merged.swap(*args);
      merged.merge(*args);
    }
    args = std::move(merged);
  }
  Derivation derivation(std::move(source));
  derivation.SetValue(kArgsObject, ArgsObject(args.value_or(Variables())));
  return std::move(derivation).Finish();
}

void CheckSettingsAreComplete(const Source& source, const Rules* rules) {
  std::vector<SettingsClasses> known = MegatronRules().megatron.classes;
  if (rules != nullptr)
    known.insert(known.end(), rules->megatron.classes.begin(), rules->megatron.classes.end());
  for (const SettingsFile& file : SettingsThatApply(source)) {
    for (const std::string& name : file.classes) CheckClass(name, file, known, source.path());
    for (const char* size : {"num_layers", "hidden_size", "num_attention_heads"}) {
      if (Holds(size, file.model)) continue;
      Fail(ErrorKind::kUnsupported,
           "{}: {} does not state {}. Add the value that the job used to that file.", source.path(),
           file.name, Quoted(size));
    }
  }
}

}  // namespace shardkeep
