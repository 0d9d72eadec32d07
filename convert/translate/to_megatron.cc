#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/hf/hf_weights.h"
#include "convert/names.h"
#include "convert/transform/cast.h"
#include "convert/translate/hyperparameters.h"
#include "convert/translate/small_reads.h"
#include "convert/translate/translate.h"
#include "convert/translate/weight_links.h"

namespace shardkeep {
namespace {

constexpr int64_t kDefaultVocabularyUnit = 128;

// Arguments that have come along from Megatron keep what they say about the training.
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
        table_(SortWrappedTensors(*source,
                                  ModelWrapper(*source, &rules, options.from_training_state))),
        derivation_(source),
        args_(EarlierArgs(*source, context)) {}

  SourcePtr Run(const ModelConfig& config) && {
    derivation_.tensors.clear();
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
    for (const auto& [condition, text] : rules_.megatron.warnings) {
      if (Holds(condition, variables_)) context_.Note("warning: " + Printable(text));
    }
    args_.merge(AdamArgs(source_));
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
    args_["padded_vocab_size"] =
        PaddedVocabulary(SizeOf("vocab_size", args_, 1 << 30, path), args_, options_.tp, path);
    CheckArgs(rules_, args_, path);
    variables_ = WithDerived(args_, rules_.megatron);
    active_ = ActiveRules(rules_, spelling_, variables_);
  }

  // Whatever the configuration says, transformers unties names whose values differ.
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

  // Megatron's optimizer always has masters. One that had none stepped the weights themselves.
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

  // Returns the weights that the source lacks.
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
        missing.emplace(rule.names.front(), rule.hf.front());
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

  // PyTorch's optimizers count steps for each parameter, and Megatron's once.
  void LeaveOutOthers() {
    std::set<int64_t> steps;
    std::vector<std::string> names;
    for (const size_t index : table_.others) {
      const std::string& name = source_.tensors()[index].name;
      const bool is_step = IsOptimizerState(name) && name.ends_with(".step");
      if (const std::optional<int64_t> step = is_step ? CountIn(source_, index) : std::nullopt) {
        steps.insert(*step);
      } else {
        names.push_back(name);
      }
    }
    if (!names.empty()) {
      context_.Note(
          "warning: left out tensors that are no weights of the model, or no Adam state under a "
          "weight's name: " +
          QuotedList(names));
    }
    if (const std::optional<int64_t> step = StoredOptimizerStep(source_)) steps.insert(*step);
    if (steps.empty()) return;
    if (!source_.FindObject("iteration")) derivation_.SetValue("iteration", *steps.rbegin());
    if (steps.size() > 1) {
      context_.Note(
          fmt::format("warning: the parameters have taken from {} to {} steps, and Megatron keeps "
                      "only the latter",
                      *steps.begin(), *steps.rbegin()));
    }
  }

  const Source& source_;
  const Rules& rules_;
  const ToMegatronOptions& options_;
  const Context& context_;
  SlotTable table_;  // What has not been translated yet.
  Derivation derivation_;
  Variables args_;
  Variables variables_;
  Spelling spelling_;
  std::vector<WeightRule> active_;
};

}  // namespace

SourcePtr ToMegatronNames(const SourcePtr& source, const Rules& rules,
                          const ToMegatronOptions& options, const Context& context) {
  const std::optional<ModelConfig> config = ReadModelConfig(*source);
  if (!config) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: Megatron's layout depends on the model's sizes, and no config.json came with this "
         "checkpoint. Give it with --config.",
         source->path());
  }
  return WithDTypeInArgs(Translator(source, rules, options, context).Run(*config));
}

}  // namespace shardkeep
