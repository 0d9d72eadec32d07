#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/model/megatron/state.h"
#include "convert/model/small_reads.h"
#include "convert/model/vocabulary_size.h"
#include "convert/translate/hyperparameters.h"
#include "convert/translate/master_proof.h"
#include "convert/translate/megatron_model.h"
#include "convert/translate/remainders.h"
#include "convert/translate/settings.h"
#include "convert/translate/translate.h"
#include "convert/translate/vocabulary.h"
#include "convert/translate/weight_links.h"

namespace shardkeep {
namespace {

// A Megatron model as its arguments and its configuration describe it.
struct Model {
  const Rules* rules = nullptr;
  Spelling spelling;
  // Megatron's arguments, in which "vocab_size" is the number of tokens without padding.
  Variables args;
  bool has_config = false;
};

Model ModelFromArgs(const Source& source, const Rules* rules, const Variables& args,
                    const Context& context) {
  Model model{rules, Spelling::In(args), WithFactsOf(source, args)};
  if (rules == nullptr) model.rules = &ChooseRules(model.args, source.path());
  CheckArgs(*model.rules, model.args, source.path());
  CheckNotInDoubt(*model.rules, model.args, source.path());
  model.args["vocab_size"] = TokensOf(source, model.args, std::nullopt, context);
  return model;
}

Model ModelFromConfig(const Source& source, const Rules& rules, const ModelConfig& config,
                      const std::optional<Variables>& stored, const Context& context) {
  const std::string& path = source.path();
  CheckModelType(rules, config, path);
  Model model{&rules, Spelling::In(stored.value_or(Variables())), {}, true};
  Variables configured = ArgsFromConfig(rules, config, model.spelling, path);
  const std::optional<int64_t> tokens = CountIn(configured["vocab_size"]);
  configured.erase("vocab_size");
  model.args = WithFactsOf(source, stored.value_or(configured));
  CheckArgs(rules, model.args, path);
  CheckArgs(rules, configured, path);
  model.args = ReadingThatAgrees(rules, model.args, configured, path);
  model.args["vocab_size"] = TokensOf(source, model.args, tokens, context);
  model.args.emplace("padded_vocab_size", model.args["vocab_size"]);
  return model;
}

Model DescribeModel(const Source& source, const Rules* rules, const Context& context) {
  CheckSettingsAreComplete(source, rules);
  const std::optional<Variables> args = ReadArgs(source);
  const std::optional<ModelConfig> config = ReadModelConfig(source);
  if (config && rules != nullptr) return ModelFromConfig(source, *rules, *config, args, context);
  if (config) {
    Fail(ErrorKind::kInvalidArgument, {{"To give a rule file that does", {Set(Option::kRules)}}},
         "{}: the tensors have Megatron's names, and there are no rules that translate them for "
         "the model type {}.",
         source.path(), Quoted(config->model_type));
  }
  if (args) return ModelFromArgs(source, rules, *args, context);
  Fail(ErrorKind::kInvalidArgument, {{"To give it", {Set(Option::kConfig)}}},
       "{}: the tensors have Megatron's names, but its arguments were not stored with them. The "
       "translation needs the model's config.json in their place.",
       source.path());
}

class Translator {
 public:
  Translator(const SourcePtr& source, Model model, const ToHfOptions& options,
             const Context& context)
      : source_(*source),
        model_(std::move(model)),
        options_(options),
        context_(context),
        variables_(WithDerived(model_.args, model_.rules->megatron)),
        view_(*source),
        weights_(view_.Weights()),
        optimizer_(options.weights_only ? OptimizerState() : view_.Optimizer(weights_, context)),
        table_(view_.Slots(weights_, optimizer_)),
        derivation_(options.trusts_masters ? source : WithMastersProved(source, table_)) {}

  SourcePtr Run() && {
    derivation_.tensors.clear();
    KeepOthers();
    TakeCarried();
    std::vector<WeightRule> rules = ActiveRules(*model_.rules, model_.spelling, variables_);
    // If several rules fit one tensor, the first applies. So those by which the model was
    // translated to Megatron go first, to restore its names.
    std::ranges::stable_partition(rules, [&](const WeightRule& rule) {
      return !rule.hf.empty() && std::ranges::count(model_.spelling.names, rule.hf.front()) > 0;
    });
    std::set<std::string> done;
    std::vector<std::string> missing;
    for (const WeightRule& rule : rules) {
      if (!done.insert(rule.names.front()).second || Apply(rule) || rule.hf.empty()) continue;
      missing.push_back(MegatronForms(rule.names.front()).front());
    }
    CheckComplete(source_, *model_.rules, table_, missing, options_.may_be_partial, context_);
    SetObjects();
    return WithAliases(std::move(derivation_).Finish());
  }

 private:
  std::string Name(Slot slot, std::string_view name) const {
    return options_.weights_only ? std::string(name) : TrainingName(slot, name);
  }

  void Keep(size_t index, std::string name) {
    derivation_.tensors.push_back({source_.tensors()[index], index});
    derivation_.tensors.back().info.name = std::move(name);
  }

  void KeepOthers() {
    if (!options_.weights_only) {
      if (!options_.keeps_other_state) CheckOnlyAdamState(source_, optimizer_);
      for (const size_t index : table_.others) Keep(index, source_.tensors()[index].name);
      return;
    }
    std::erase_if(derivation_.left_out,
                  [&](const std::string& name) { return view_.IsOptimizerState(name); });
    std::vector<std::string> names;
    names.reserve(table_.others.size());
    for (const size_t index : table_.others) names.push_back(source_.tensors()[index].name);
    if (!names.empty())
      context_.Note("left out the optimizer's and the training loop's state: " + QuotedList(names));
  }

  void TakeCarried() {
    for (const Slot slot : kSlots) {
      std::erase_if(table_[slot], [&](const auto& entry) {
        if (!entry.first.starts_with(kCarriedPrefix)) return false;
        Keep(entry.second, Name(slot, entry.first.substr(kCarriedPrefix.size())));
        return true;
      });
    }
  }

  // Translates the tensors that `rule` covers, and returns whether the source has the weight.
  bool Apply(const WeightRule& rule) {
    std::vector<Link> used;
    for (const std::string& pattern : rule.names) {
      for (const std::string& form : MegatronForms(pattern)) {
        std::vector<Link> links = Reversed(LinksOf(rule, form, variables_, source_.path()));
        if (!StartsIn(links, table_)) continue;
        if (rule.hf.empty()) CheckZero(links);
        if (!used.empty()) CheckCopy(links, used);
        if (!used.empty() || rule.hf.empty()) {
          EraseStarts(links, table_);
        } else {
          used = std::move(links);
        }
      }
    }
    const bool found = !used.empty() && table_[Slot::kWeight].contains(used.front().from.name);
    AddLinked(
        used, table_, [&](Slot slot, std::string_view name) { return Name(slot, name); },
        derivation_);
    EraseStarts(used, table_);
    if (found) NoteTiedNames(rule);
    return found;
  }

  std::optional<size_t> WeightAt(const Link& link) const {
    const auto found = table_[Slot::kWeight].find(link.from.name);
    return found != table_[Slot::kWeight].end() ? std::optional(found->second) : std::nullopt;
  }

  void CheckZero(const std::vector<Link>& links) const {
    for (const Link& link : links) {
      const std::optional<size_t> weight = WeightAt(link);
      if (!weight || IsAllZero(source_, *weight)) continue;
      Fail(ErrorKind::kUnsupported,
           {{"To leave it out, and accept that the model computes other results",
             {Set(Option::kExclude)}}},
           "{}: tensor {} is not zero, and transformers' {} has no such weight.", source_.path(),
           Quoted(link.from.name), Quoted(model_.rules->name));
    }
  }

  void CheckCopy(const std::vector<Link>& links, const std::vector<Link>& originals) const {
    for (size_t i = 0; i < links.size(); ++i) {
      if (i > 0 && links[i].from.name == links[i - 1].from.name) continue;
      const std::optional<size_t> copy = WeightAt(links[i]);
      const std::optional<size_t> original = WeightAt(originals[i]);
      if (copy && original ? AreSameTensor(source_, *copy, *original) : !copy) continue;
      Fail(ErrorKind::kInvalidArgument, {{"To leave that one out", {Set(Option::kExclude)}}},
           "{}: {} and {} are two names for one weight, but they differ. One of them is stale.",
           source_.path(), Quoted(originals[i].from.name), Quoted(links[i].from.name));
    }
  }

  void NoteTiedNames(const WeightRule& rule) {
    for (const std::string& name : rule.tied) {
      if (options_.with_tied_names || std::ranges::count(model_.spelling.copies, name) > 0)
        aliases_[Name(Slot::kWeight, name)] = Name(Slot::kWeight, rule.hf.front());
    }
  }

  SourcePtr WithAliases(const SourcePtr& translated) const {
    Derivation derivation(translated);
    for (const auto& [name, target] : aliases_) {
      // A head that is not tied has been translated as a tensor of its own.
      if (translated->FindTensor(name)) continue;
      Derivation::Tensor alias = derivation.tensors[translated->TensorIndex(target)];
      alias.info.name = name;
      alias.info.alias_of = target;
      derivation.tensors.push_back(std::move(alias));
    }
    return std::move(derivation).Finish();
  }

  void SetObjects() {
    // Extra state belongs to Megatron's modules, and holds at most the statistics of FP8 training.
    // The YAML settings are dropped too, since config.json takes their place.
    std::erase_if(derivation_.objects, [](const Derivation::Object& object) {
      const std::string& name = object.info.name;
      return name.find("._extra_state") != std::string::npos || name == kBridgeSettingsObject ||
             name == kNemoSettingsObject;
    });
    const std::optional<int64_t> step =
        options_.weights_only ? std::nullopt : StoredOptimizerStep(source_, optimizer_);
    if (step) derivation_.SetValue("optimizer.step", *step);
    if (model_.has_config) {
      UpdateConfig();
    } else {
      BuildConfig();
    }
  }

  // Returns `config` with the embedding's dtype, because transformers rounds the weights to the
  // configuration's dtype as it loads them.
  std::string WithOwnDType(const std::string& config) const {
    const std::optional<size_t> embedding = source_.FindTensor(kWordEmbeddings);
    return embedding ? WithConfigDType(config, source_.tensors()[*embedding].dtype) : config;
  }

  void UpdateConfig() {
    std::string text = ReadConfigText(source_).value_or("");
    const Value& tokens = model_.args.at("vocab_size");
    if (Evaluate("vocab_size", ParseModelConfig(text, source_.path()).values) != tokens) {
      text = WithConfigSetting(text, "vocab_size", std::to_string(tokens.AsInt()));
      context_.Note(fmt::format("set vocab_size to {} in config.json, as the weights have it",
                                tokens.AsInt()));
    }
    derivation_.SetBytes(std::string(kConfigObject), WithOwnDType(text));
  }

  void BuildConfig() {
    Variables config = ConfigFromArgs(*model_.rules, model_.args);
    config["vocab_size"] = model_.args.at("vocab_size");
    config["dtype"] = config["torch_dtype"] = "float32";
    derivation_.SetBytes(std::string(kConfigObject), WithOwnDType(FormatConfig(config)));
    context_.Note(
        fmt::format("built a config.json for {} from {}. It does not name the special tokens, so "
                    "add those with the tokenizer.",
                    FormatValue(config["model_type"]), OriginOf(model_.args)));
  }

  const Source& source_;
  Model model_;
  const ToHfOptions& options_;
  const Context& context_;
  Variables variables_;
  ModelView view_;
  ModelWeights weights_;
  OptimizerState optimizer_;
  SlotTable table_;  // The tensors that have not been translated yet.
  Derivation derivation_;
  std::map<std::string, std::string> aliases_;
};

}  // namespace

SourcePtr ToHfNames(SourcePtr source, const Rules* rules, const ToHfOptions& options,
                    const Context& context) {
  source = WithoutMegatronWrapper(WithSettingsAsArgs(std::move(source)), context);
  if (!options.weights_only) source = WithRemaindersJoined(std::move(source));
  return Translator(source, DescribeModel(*source, rules, context), options, context).Run();
}

}  // namespace shardkeep
