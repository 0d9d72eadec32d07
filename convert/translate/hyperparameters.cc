#include "convert/translate/hyperparameters.h"

#include <set>
#include <string>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"
#include "convert/model/megatron/arguments.h"
#include "convert/model/megatron/optimizer_keys.h"
#include "convert/model/small_reads.h"
#include "convert/translate/arguments.h"

namespace shardkeep {
namespace {

[[noreturn]] void RefuseOptimizer(const Source& source, const std::string& problem) {
  Fail(ErrorKind::kUnsupported,
       {{"To translate the weights alone and give up the optimizer's state, if its names have "
         "'optim' in them",
         {Set(Option::kExclude, {"*optim*"})}}},
       "{}: {}, so training could not resume as it was.", source.path(), problem);
}

// Adds the step counts in the entry `name` to `steps`. The entry is a tensor, a number, or a dict
// of numbers by parameter.
void AddStepsIn(const Source& source, const std::string& name, std::set<int64_t>& steps) {
  const auto add = [&](std::optional<int64_t> step) {
    if (step) steps.insert(*step);
  };
  if (const std::optional<size_t> tensor = source.FindTensor(name))
    return add(CountIn(source, *tensor));
  const Value value = source.ReadObject(name);
  add(CountIn(value));
  for (const auto& [parameter, step] : EntriesOf(&value)) add(CountIn(step));
}

}  // namespace

std::optional<int64_t> StoredOptimizerStep(const Source& source, const OptimizerState& optimizer) {
  std::set<int64_t> steps;
  if (optimizer.step) AddStepsIn(source, *optimizer.step, steps);
  for (const auto& [parameter, entries] : optimizer.parameters) {
    if (entries.contains("step")) AddStepsIn(source, entries.at("step"), steps);
  }
  // Fused optimizers, such as Megatron's, keep the count in their parameter groups. An empty
  // group's count stays at 0, and is ignored.
  Value::Items groups = optimizer.groups;
  for (const Value& fields : megatron::SplitChain(megatron::ObjectOrNone(source, "optimizer"))) {
    const Value::Items& own = ItemsOf(FieldOf(FindField(fields, "optimizer"), "param_groups"));
    groups.insert(groups.end(), own.begin(), own.end());
  }
  for (const Value& group : steps.empty() ? groups : Value::Items()) {
    if (const int64_t step = CountIn(Evaluate("group['step']", {{"group", group}})).value_or(0))
      steps.insert(step);
  }
  if (steps.size() > 1) {
    RefuseOptimizer(source, fmt::format("the parameters have taken from {} to {} steps, and a "
                                        "translation keeps one count for all",
                                        *steps.begin(), *steps.rbegin()));
  }
  return steps.empty() ? std::nullopt : std::optional(*steps.begin());
}

Variables AdamArgs(const Source& source, const OptimizerState& optimizer) {
  const Assignments arguments = {{"lr", "group['lr']"},
                                 {"adam_beta1", "group['betas'][0]"},
                                 {"adam_beta2", "group['betas'][1]"},
                                 {"adam_eps", "group['eps']"},
                                 {"weight_decay", "group['weight_decay']"}};
  const Assignments other_updates = {
      {"maximize", "group['maximize']"},
      {"no bias correction", "group['bias_correction'] == False"},
      {"weight decay in the gradient",
       "group['decoupled_weight_decay'] == False and group['weight_decay']"}};
  Variables args;
  for (const Value& group : optimizer.groups) {
    for (const auto& [update, condition] : other_updates) {
      if (Holds(condition, {{"group", group}}))
        RefuseOptimizer(source, "the optimizer uses " + update + ", unlike Megatron's AdamW");
    }
    for (const auto& [name, value] : EvaluateAll(arguments, {{"group", group}})) {
      if (!FloatOf(&value)) continue;
      Value& known = args.emplace(name, value).first->second;
      if (name == "weight_decay" && !IsTrue(known)) known = value;
      if (AreEqual(known, value) || (name == "weight_decay" && !IsTrue(value))) continue;
      RefuseOptimizer(source, fmt::format("the parameter groups have {} and {} as {}, and "
                                          "Megatron's have one value",
                                          FormatValue(known), FormatValue(value), name));
    }
  }
  return args;
}

void CheckOnlyAdamState(const Source& source, const OptimizerState& optimizer) {
  const std::set<std::string, std::less<>> adam_keys = {std::string(kMasterStateKey), "exp_avg",
                                                        "exp_avg_sq", "step"};
  std::vector<std::string> names;
  for (const auto& [parameter, entries] : optimizer.parameters) {
    const bool has_one_moment = entries.contains("exp_avg") != entries.contains("exp_avg_sq");
    for (const auto& [key, name] : entries) {
      const bool is_unset = source.FindObject(name) && source.ReadObject(name) == Value();
      if (adam_keys.contains(key) ? has_one_moment && key.starts_with("exp_avg") : !is_unset)
        names.push_back(name);
    }
  }
  for (const std::string& name : optimizer.unknown) {
    // A single number, such as a loss scale, is not the state of a parameter.
    const std::optional<size_t> tensor = source.FindTensor(name);
    if (tensor && ElementCount(source.tensors()[*tensor].shape) > 1) names.push_back(name);
  }
  if (!names.empty()) {
    RefuseOptimizer(source,
                    "only a master weight and both of Adam's moments are translated for "
                    "each weight, and not " +
                        QuotedList(names));
  }
}

}  // namespace shardkeep
