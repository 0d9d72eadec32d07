#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/expected/expectations.h"
#include "convert/model/megatron/arguments.h"
#include "convert/model/megatron/state.h"
#include "convert/model/small_reads.h"
#include "convert/transform/cast.h"
#include "convert/translate/hyperparameters.h"
#include "convert/translate/job_flags.h"
#include "convert/translate/master_proof.h"
#include "convert/translate/translate.h"
#include "convert/translate/weight_links.h"

namespace shardkeep {
namespace {

constexpr int64_t kDefaultVocabularyUnit = 128;

// Returns the arguments to start from. If `source` came from Megatron and still has its arguments,
// what they say about the training is kept.
Variables EarlierArgs(const Source& source, const Context& context) {
  Variables args = ReadArgs(source).value_or(Variables());
  if (!args.contains("make_vocab_size_divisible_by")) {
    if (source.FindObject(kArgsObject))
      context.Note("Megatron's arguments replace the object 'args'");
    return {{"make_vocab_size_divisible_by", kDefaultVocabularyUnit}};
  }
  for (const auto& [name, neutral] : MegatronRules().megatron.neutral) {
    if (IsTrue(Evaluate(name, args))) args[name] = Evaluate(neutral, {});
  }
  // These arguments describe the job that saved them, and not the model and the state as they are
  // now.
  for (const char* name :
       {kSettingsArgument, "activation_func", "no_save_optim", "use_legacy_models",
        "use_precision_aware_optimizer", "use_te_activation_func"}) {
    args.erase(name);
  }
  return args;
}

class Translator {
 public:
  Translator(const SourcePtr& source, const Rules& rules, const ToMegatronOptions& options,
             const Context& context)
      : source_(*source),
        rules_(rules),
        options_(options),
        context_(context),
        view_(*source),
        weights_(WeightsByRules(view_, rules, options.from_training_state)),
        optimizer_(view_.Optimizer(weights_, context)),
        table_(view_.Slots(weights_, optimizer_)),
        derivation_(WithMastersProved(source, table_)),
        args_(EarlierArgs(*source, context)) {}

  SourcePtr Run(const ModelConfig& config) && {
    CheckModelType(rules_, config, source_.path());
    CheckOnlyAdamState(source_, optimizer_);
    derivation_.tensors.clear();
    // Beside Megatron's names, old YAML files would be taken for the settings of the new
    // checkpoint.
    std::erase_if(derivation_.objects, [](const Derivation::Object& object) {
      return object.info.name == kBridgeSettingsObject || object.info.name == kNemoSettingsObject;
    });
    spelling_.has_base_prefix = std::ranges::any_of(table_[Slot::kWeight], [&](const auto& entry) {
      return entry.first.starts_with(rules_.base_prefix + ".");
    });
    Configure(config);
    MergeTiedNames();
    if (spelling_.head_differs) Configure(config);
    SupplyMasters();
    TakeCarried();
    const std::vector<std::string> missing = ApplyRules();
    CheckComplete(source_, rules_, table_, missing, options_.may_be_partial, context_);
    LeaveOutOthers();
    if (!optimizer_.parameters.empty()) TakeAdamSettings();
    NoteJobNeeds(rules_.megatron, variables_, context_);
    args_[Spelling::kArgument] = spelling_.ToValue();
    derivation_.SetValue(kArgsObject, ArgsObject(args_));
    return Cast(std::move(derivation_).Finish(), DType::kF32, [](const TensorInfo& tensor) {
      return tensor.name.starts_with(MegatronName(Slot::kMaster, "")) &&
             BitsPerElement(tensor.dtype) == 16;
    });
  }

 private:
  void Configure(const ModelConfig& config) {
    const std::string& path = source_.path();
    for (const auto& [name, value] : ArgsFromConfig(rules_, config, spelling_, path))
      args_[name] = value;
    args_["tensor_model_parallel_size"] = options_.tp;
    // Megatron-LM's loader reads these two arguments without a default.
    args_.emplace("pipeline_model_parallel_size", 1);
    args_.emplace("data_parallel_random_init", false);
    args_["padded_vocab_size"] =
        PaddedVocabulary(SizeOf("vocab_size", args_, 1 << 30, path), args_, options_.tp, path);
    CheckArgs(rules_, args_, path);
    variables_ = WithDerived(args_, rules_.megatron);
    active_ = ActiveRules(rules_, spelling_, variables_);
  }

  // Merges each second name of a tied weight into the first. If their values differ, it records
  // that the head is untied, as transformers does whatever the configuration says.
  void MergeTiedNames() {
    const auto has_own_rule = [&](const std::string& name) {
      return std::ranges::any_of(
          active_, [&](const WeightRule& rule) { return std::ranges::count(rule.hf, name) > 0; });
    };
    const auto& weights = table_[Slot::kWeight];
    for (const WeightRule& rule : active_) {
      for (const std::string& name : rule.tied) {
        if (!weights.contains(name) || has_own_rule(name)) continue;
        const std::string& own = rule.hf.front();
        if (weights.contains(own) && !AreSameTensor(source_, weights.at(own), weights.at(name))) {
          spelling_.head_differs = true;
          continue;
        }
        for (auto& slot : table_.slots) {
          if (slot.contains(name)) slot.emplace(own, slot.at(name));
        }
        table_.Erase(name);
        spelling_.copies.push_back(name);
      }
    }
  }

  // Gives each weight that has moments but no master weight itself as one. Megatron's optimizer
  // always has master weights, and an optimizer without them updated the weights directly.
  void SupplyMasters() {
    for (const auto& [name, moment] : table_[Slot::kExpAvg]) {
      if (table_[Slot::kWeight].contains(name))
        table_[Slot::kMaster].emplace(name, table_[Slot::kWeight].at(name));
    }
  }

  void TakeCarried() {
    const auto is_carried = [&](const std::string& name) {
      return std::ranges::any_of(rules_.megatron.carried, [&](const std::string& pattern) {
        return MatchesPattern(spelling_.Of(pattern, rules_), name);
      });
    };
    for (const Slot slot : kSlots) {
      std::erase_if(table_[slot], [&](const auto& entry) {
        if (!is_carried(entry.first)) return false;
        derivation_.tensors.push_back({source_.tensors()[entry.second], entry.second});
        derivation_.tensors.back().info.name =
            MegatronName(slot, std::string(kCarriedPrefix) + entry.first);
        return true;
      });
    }
  }

  // Translates the weights by the active rules, and returns the names of those that the source
  // lacks.
  std::vector<std::string> ApplyRules() {
    for (const WeightRule& rule : active_) {
      if (rule.hf.empty()) AddZeroWeight(rule);
    }
    std::set<std::string> done;
    std::map<std::string, std::string> missing;
    for (const WeightRule& rule : active_) {
      if (rule.hf.empty() || done.contains(rule.names.front())) continue;
      if (Apply(rule)) {
        done.insert(rule.names.front());
        missing.erase(rule.names.front());
      } else {
        missing.emplace(rule.names.front(), WithWildcards(rule.hf.front()));
      }
    }
    std::vector<std::string> names;
    names.reserve(missing.size());
    for (const auto& [key, name] : missing) names.push_back(name);
    return names;
  }

  std::vector<Link> StackedLinks(const WeightRule& rule, const std::string& pattern) const {
    return LinksOf(rule, MegatronForms(pattern).front(), variables_, source_.path());
  }

  bool Apply(const WeightRule& rule) {
    std::vector<Link> links;
    for (const std::string& pattern : rule.names) {
      links = StackedLinks(rule, pattern);
      if (!StartsIn(links, table_)) return false;
      AddLinked(links, table_, MegatronName, derivation_);
    }
    EraseStarts(links, table_);
    spelling_.names.push_back(rule.hf.front());
    return true;
  }

  void AddZeroWeight(const WeightRule& rule) {
    for (const std::string& pattern : rule.names) {
      const Link::End end = StackedLinks(rule, pattern).front().to;
      for (const Slot slot : kSlots) {
        if (table_[slot].empty()) continue;
        const DType dtype = source_.tensors()[table_[slot].begin()->second].dtype;
        derivation_.AddZeros(MegatronName(slot, end.name), dtype, end.shape);
      }
    }
  }

  std::vector<std::string> NamesOf(const std::vector<size_t>& tensors) const {
    std::vector<std::string> names;
    names.reserve(tensors.size());
    for (const size_t index : tensors) names.push_back(source_.tensors()[index].name);
    return names;
  }

  void LeaveOutOthers() const {
    if (!weights_.strays.empty()) {
      Fail(ErrorKind::kUnsupported, {{"To give them up", {Set(Option::kExclude)}}},
           "{}: Megatron's model has no place for {}, which were trained with it.", source_.path(),
           QuotedList(NamesOf(weights_.strays)));
    }
    if (!weights_.others.empty())
      context_.Note("left out what is no part of the model: " +
                    QuotedList(NamesOf(weights_.others)));
  }

  // Carries the optimizer's hyperparameters and step count over. PyTorch's optimizers count steps
  // for each parameter, while Megatron's keeps one count.
  void TakeAdamSettings() {
    for (const auto& [name, value] : AdamArgs(source_, optimizer_)) args_[name] = value;
    const std::optional<int64_t> step = StoredOptimizerStep(source_, optimizer_);
    if (!step) return;
    derivation_.SetValue("optimizer.step", *step);
    if (CountIn(megatron::ObjectOrNone(source_, "iteration")).value_or(0) == 0)
      derivation_.SetValue("iteration", *step);
  }

  const Source& source_;
  const Rules& rules_;
  const ToMegatronOptions& options_;
  const Context& context_;
  ModelView view_;
  ModelWeights weights_;
  OptimizerState optimizer_;
  SlotTable table_;  // The tensors that have not been translated yet.
  Derivation derivation_;
  Variables args_;
  Variables variables_;
  Spelling spelling_;
  std::vector<WeightRule> active_;
};

}  // namespace

ModelWeights WeightsByRules(const ModelView& view, const Rules& rules, bool from_training_state) {
  return view.Weights(
      EvidenceFor(view.source(), {.rules = &rules, .is_training_state = from_training_state}));
}

SourcePtr ToMegatronNames(const SourcePtr& source, const Rules& rules,
                          const ToMegatronOptions& options, const Context& context) {
  const std::optional<ModelConfig> config = ReadModelConfig(*source);
  if (!config) {
    Fail(ErrorKind::kInvalidArgument, {{"To give one", {Set(Option::kConfig)}}},
         "{}: Megatron's layout depends on the model's sizes, and no config.json came with this "
         "checkpoint.",
         source->path());
  }
  return WithDTypeInArgs(Translator(source, rules, options, context).Run(*config));
}

}  // namespace shardkeep
