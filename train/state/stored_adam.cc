#include "train/state/stored_adam.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"
#include "ckpt/model/naming.h"
#include "convert/deepspeed/optimizer_names.h"
#include "convert/deepspeed/universal_dicts.h"
#include "convert/names.h"
#include "convert/pickle/python.h"
#include "convert/rules/rules.h"
#include "convert/translate/small_reads.h"

namespace shardkeep::train {
namespace {

using deepspeed::OptimizerNames;

constexpr std::string_view kWayOut =
    "To train from the weights alone, set optimizer.load_state = false.";

[[noreturn]] void Refuse(const Source& source, ErrorKind kind, const std::string& problem) {
  Fail(kind, "{}: {}. {}", source.path(), problem, kWayOut);
}

std::optional<std::string_view> PrefixFor(std::string_view key) {
  if (key == "exp_avg") return kExpAvgPrefix;
  if (key == "exp_avg_sq") return kExpAvgSqPrefix;
  if (key == "remainder" || key == "param_remainders") return kRemainderPrefix;
  if (IsMasterKey(key)) return kMasterPrefix;
  return std::nullopt;
}

OptimizerNames ReadNames(const Source& source, const Inventory& inventory,
                         const StoredWeights& weights, const Context& context) {
  std::map<std::string, size_t> stored;
  std::vector<size_t> order;
  for (const WeightInfo& weight : inventory.weights) {
    order.push_back(weights.at(weight.name));
    stored.emplace(source.tensors()[order.back()].name, order.back());
  }
  for (size_t i = 0; i < source.tensors().size(); ++i) {
    const std::string& name = source.tensors()[i].name;
    if (!IsOptimizerState(name) && MatchesAnyGlob(inventory.unused_parameters, name))
      stored.emplace(name, i);
  }
  try {
    OptimizerNames names = deepspeed::FindOptimizerNames(source);
    deepspeed::NameParameters(source, "", stored, order, names, context);
    return names;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInvalidArgument) throw;
    Fail(error.kind(), "{} That is an option of 'shardkeep convert'. {}", error.what(), kWayOut);
  }
}

// An optimizer may know the weights under other prefixes than the state dict does.
std::string CommonWrapper(const OptimizerNames& names, const Rules* rules) {
  if (rules == nullptr) return "";
  std::map<std::string, int64_t> counts = {{"", 0}};
  for (const auto& [name, entries] : names.parameters) {
    if (const std::optional<RuleMatch> match = rules->Match(name)) ++counts[match->wrapper];
  }
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

class AdamFinder {
 public:
  AdamFinder(const Source& source, const Inventory& inventory, const StoredWeights& weights,
             const Context& context)
      : source_(source),
        inventory_(inventory),
        context_(context),
        names_(ReadNames(source, inventory, weights, context)) {}

  StoredAdam Run() && {
    SortParameters();
    std::ranges::copy_if(names_.unknown, std::back_inserter(left_out_),
                         [&](const std::string& name) { return HasManyElements(name); });
    // DeepSpeed's reader gathers the scalars of all parameters.
    for (const auto& [key, value] : names_.wrapper) {
      if (KeyName(key) == "mu_product") RefuseKey("optimizer.mu_product");
    }
    if (HasMoments()) {
      adam_.step = Step();
    } else if (!left_out_.empty()) {
      Refuse(source_, ErrorKind::kUnsupported,
             "it is not known which weights this optimizer state belongs to: " +
                 QuotedList(left_out_));
    } else if (!names_.all.empty()) {
      context_.Note(source_.path() + ": Adam's moments are not stored, so they start at zero");
    }
    if (!left_out_.empty()) {
      context_.Note("warning: left out optimizer state that is for no weight of the model: " +
                    QuotedList(left_out_));
    }
    return std::move(adam_);
  }

 private:
  bool HasManyElements(const std::string& name) const {
    const std::optional<size_t> tensor = source_.FindTensor(name);
    return tensor && ElementCount(source_.tensors()[*tensor].shape) > 1;
  }

  [[noreturn]] void RefuseKey(const std::string& entry) const {
    const bool is_amsgrad = entry.find("max_exp_avg_sq") != std::string::npos;
    Refuse(source_, ErrorKind::kUnsupported,
           fmt::format("{} is state of {}, which plain Adam and AdamW cannot go on with",
                       Quoted(entry), is_amsgrad ? "AMSGrad" : "another optimizer"));
  }

  void SortParameters() {
    const WeightNames known(inventory_);
    const std::string wrapper = CommonWrapper(names_, inventory_.rules);
    for (const auto& [parameter, entries] : names_.parameters) {
      const std::string plain = WithoutTorchWrappers(parameter);
      const WeightInfo* weight =
          plain.starts_with(wrapper) ? known.Find(plain.substr(wrapper.size())) : nullptr;
      for (const auto& [key, entry] : entries) {
        if (weight == nullptr) {
          if (HasManyElements(entry)) left_out_.push_back(entry);
        } else if (key == "step") {
          AddStep(entry);
        } else {
          AddTensor(*weight, key, entry);
        }
      }
    }
  }

  void AddTensor(const WeightInfo& weight, const std::string& key, const std::string& entry) {
    const std::optional<std::string_view> prefix = PrefixFor(key);
    const std::optional<size_t> index = source_.FindTensor(entry);
    if (!index && source_.ReadObject(entry) == Value()) return;
    if (!prefix || !index) RefuseKey(entry);
    const TensorInfo& tensor = source_.tensors()[*index];
    const bool is_remainder = *prefix == kRemainderPrefix;
    if (tensor.shape != weight.shape ||
        !(is_remainder ? tensor.dtype == DType::kI16 : IsCastable(tensor.dtype))) {
      Refuse(source_, ErrorKind::kUnsupported,
             fmt::format("tensor {} is {}, but its weight needs {} of the shape {}", Quoted(entry),
                         FormatType(tensor), is_remainder ? "I16" : "floats of 16 bits or more",
                         FormatShape(weight.shape)));
    }
    const auto [first, is_new] = adam_.tensors.emplace(std::string(*prefix) + weight.name, *index);
    if (is_new || context_.group().rank() != 0 || AreSameTensor(source_, first->second, *index))
      return;
    Refuse(source_, ErrorKind::kInvalidArgument,
           fmt::format("{} and {} differ, but are for one weight in the configured model",
                       Quoted(source_.tensors()[first->second].name), Quoted(entry)));
  }

  // Throws if there are only some.
  bool HasMoments() const {
    std::vector<std::string> lacking;
    bool has_first = false;
    bool has_second = false;
    for (const WeightInfo& weight : inventory_.weights) {
      const bool first = adam_.tensors.contains(std::string(kExpAvgPrefix) + weight.name);
      const bool second = adam_.tensors.contains(std::string(kExpAvgSqPrefix) + weight.name);
      if (!first || !second) lacking.push_back(weight.name);
      has_first |= first;
      has_second |= second;
    }
    if (has_first != has_second) {
      Refuse(source_, ErrorKind::kUnsupported,
             fmt::format("the optimizer has no {}, so it is not Adam or AdamW",
                         has_first ? "exp_avg_sq" : "exp_avg"));
    }
    if (has_first && !lacking.empty()) {
      Refuse(source_, ErrorKind::kUnsupported,
             fmt::format("Adam's moments are missing for {}, as for frozen weights, but a run "
                         "trains all weights with one step count",
                         QuotedList(lacking)));
    }
    return has_first;
  }

  void AddStep(const std::string& entry) {
    const auto add = [&](std::optional<int64_t> step) {
      if (!step)
        Refuse(source_, ErrorKind::kInvalidArgument, Quoted(entry) + " is no count of steps");
      steps_.insert(*step);
    };
    if (const std::optional<size_t> tensor = source_.FindTensor(entry))
      return add(CountIn(source_, *tensor));
    const Value value = source_.ReadObject(entry);
    if (value.kind() != Value::Kind::kDict) return add(CountIn(value));
    for (const auto& [parameter, step] : value.entries()) add(CountIn(step));
  }

  // The fused optimizers count by group.
  void AddGroupSteps() {
    for (const Value& group : names_.groups) {
      const Value* step = FindField(group, "step");
      if (step != nullptr && CountIn(*step)) steps_.insert(*CountIn(*step));
    }
    for (const std::string& name : names_.unknown) {
      if (name.find(".param_groups.") != std::string::npos && name.ends_with(".step"))
        AddStep(name);
    }
  }

  int64_t Step() {
    if (steps_.empty() && names_.step) AddStep(*names_.step);
    if (steps_.empty()) AddGroupSteps();
    if (steps_.size() > 1) {
      context_.Note(
          fmt::format("warning: {}: the weights have taken from {} to {} steps, and Adam's bias "
                      "correction goes on from the latter for all",
                      source_.path(), *steps_.begin(), *steps_.rbegin()));
    }
    if (!steps_.empty()) return *steps_.rbegin();
    const int64_t loop_step = deepspeed::StoredStep(source_);
    if (loop_step == 0) {
      Refuse(source_, ErrorKind::kInvalidArgument,
             "Adam's moments are stored without the step count that its bias correction needs");
    }
    context_.Note(
        fmt::format("warning: {}: the optimizer has no step count, so the training loop's {} is "
                    "assumed",
                    source_.path(), loop_step));
    return loop_step;
  }

  const Source& source_;
  const Inventory& inventory_;
  const Context& context_;
  OptimizerNames names_;
  StoredAdam adam_;
  std::set<int64_t> steps_;
  std::vector<std::string> left_out_;
};

}  // namespace

StoredAdam FindAdam(const Source& source, const Inventory& inventory, const StoredWeights& weights,
                    const Context& context) {
  return AdamFinder(source, inventory, weights, context).Run();
}

}  // namespace shardkeep::train
