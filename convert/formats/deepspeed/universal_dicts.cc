#include "convert/formats/deepspeed/universal_dicts.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/pickle_writer.h"
#include "convert/containers/torch/nesting.h"
#include "convert/formats/deepspeed/small_state.h"
#include "convert/model/optimizer_state.h"

namespace shardkeep::deepspeed {
namespace {

// DeepSpeed's loader needs a version that it can parse. This is the release that the layout was
// tested with.
constexpr const char* kDefaultVersion = "0.20.3";

using Names = std::vector<std::string>;

// Returns the count of training steps under one of its usual names, or 0.
int64_t StoredStep(const Source& source) {
  for (const char* name : {"global_steps", "global_step", "step", "iteration"}) {
    const Value value = source.FindObject(name) ? source.ReadObject(name) : Value();
    if (IntOf(&value) >= 0) return *IntOf(&value);
  }
  return 0;
}

class DictMaker {
 public:
  DictMaker(const Source& source, const TrainingState& state, bool is_fresh, const Context& context)
      : source_(source), state_(state), is_fresh_(is_fresh), context_(context) {}

  UniversalDicts Run() {
    FormGroups();
    CheckStepsInGroups();
    ChooseLikelyBuffers();
    UniversalDicts dicts{.global_steps = StoredStep(source_)};
    if (!source_.FindObject("global_steps")) dicts.global_steps = FirstStep().value_or(0);
    const Value::Entries engine = EngineState(dicts.global_steps);
    dicts.model = ModelDict(engine, false);
    dicts.stage3_model = ModelDict(engine, true);
    dicts.optimizer = OptimizerDictionary();
    NoteLosses(Value::List({dicts.model, dicts.optimizer}));
    return dicts;
  }

 private:
  const TensorInfo& InfoOf(const std::string& name) const {
    const auto weights = state_.weights.find(name);
    return source_.tensors()[weights != state_.weights.end()
                                 ? weights->second
                                 : state_.optimized.at(name).tensors.begin()->second];
  }

  // Returns the name under which the tensor `name`, or one tied to it, has optimizer state. Returns
  // `name` if there is none.
  std::string OwnerOf(const std::string& name) const {
    const auto found = owners_.find(InfoOf(name).alias_of.value_or(InfoOf(name).name));
    return found != owners_.end() && !state_.optimized.contains(name) ? found->second : name;
  }

  std::optional<int64_t> FirstStep() const {
    for (const auto& [name, optimized] : state_.optimized) {
      if (IntOf(&optimized.step) >= 0) return IntOf(&optimized.step);
    }
    return std::nullopt;
  }

  void FormGroups() {
    std::set<std::string> left;
    for (const auto& [name, optimized] : state_.optimized) {
      left.insert(name);
      owners_.emplace(InfoOf(name).alias_of.value_or(InfoOf(name).name), name);
    }
    for (const Value& group : state_.groups) {
      Names& members = members_.emplace_back();
      for (const Value& member : ItemsOf(FindField(group, "params"))) {
        if (left.erase(KeyName(member)) > 0) members.push_back(KeyName(member));
      }
      groups_.push_back(WithParams(group, {members_.size() - 1}));
    }
    if (left.empty()) return;
    members_.emplace_back(left.begin(), left.end());
    groups_.push_back(Value::Dict({{"params", Value::List({members_.size() - 1})}}));
  }

  std::set<double> StepsOf(const Names& names) const {
    std::set<double> steps;
    for (const std::string& name : names) {
      if (const std::optional<double> step = FloatOf(&state_.optimized.at(name).step))
        steps.insert(*step);
    }
    return steps;
  }

  void CheckStepsInGroups() const {
    for (const Names& members : members_) {
      const std::set<double> steps = StepsOf(members);
      if (steps.size() <= 1) continue;
      Fail(ErrorKind::kUnsupported,
           {{"To write the weights alone, without the optimizer state", {Set(Option::kExclude)}}},
           "{}: the parameters of one group have taken from {} to {} steps, and DeepSpeed keeps "
           "one count for a group, so training could not resume as it was.",
           source_.path(), *steps.begin(), *steps.rbegin());
    }
  }

  // Returns the step count that ZeRO stage 3 gives to all groups. If their counts differ, the
  // result has none, so that the load fails rather than resume wrongly.
  Value CommonState() const {
    std::set<double> steps;
    for (const Names& members : members_) steps.merge(StepsOf(members));
    if (steps.size() > 1) return Value::Dict({});
    return Value::Dict({{"step", StepValue(state_, FirstStep().value_or(0))}});
  }

  // Guesses which tensors are buffers. DeepSpeed takes buffers from the model files, but nothing
  // says which tensors those are. Each guess is read once more for those files, so the largest
  // candidates are taken for parameters.
  void ChooseLikelyBuffers() {
    std::vector<std::pair<int64_t, std::string>> by_size;
    for (const auto& [name, tensor] : state_.weights) {
      const TensorInfo& info = InfoOf(name);
      const bool is_trained = !is_fresh_ && state_.optimized.contains(OwnerOf(name));
      const bool is_matrix = info.shape.size() > 1 && name.ends_with("weight");
      if (!is_trained && !is_matrix) by_size.emplace_back(info.size_bytes(), name);
    }
    std::ranges::sort(by_size);
    int64_t room = std::max(4 * kMiB, source_.contents().TensorBytes() / 12);
    Names too_large;
    for (const auto& [size, name] : by_size) {
      room -= size;
      if (room >= 0 || !IsFloat(InfoOf(name).dtype)) {
        buffers_.insert(name);
      } else {
        too_large.push_back(name);
      }
    }
    if (too_large.empty()) return;
    context_.Note(
        "these are taken for parameters, and DeepSpeed will refuse any that is a buffer: " +
        QuotedList(too_large));
  }

  Value Module(bool for_stage3) const {
    Value::Entries module;
    for (const auto& [name, tensor] : state_.weights) {
      const auto optimized = state_.optimized.find(OwnerOf(name));
      // Weights that serve as their own master weights can be restored from those exactly.
      const bool is_redundant =
          for_stage3 || (optimized != state_.optimized.end() &&
                         !optimized->second.tensors.contains(std::string(kMasterStateKey)));
      module.emplace_back(name, is_redundant && !buffers_.contains(OwnerOf(name))
                                    ? InlineArray(kTensorTag, InfoOf(name).dtype, {0}, "")
                                    : Reference(tensor));
    }
    for (const std::string& name : state_.others) {
      if (IsInModule(name))
        module.emplace_back(name.substr(state_.prefix.size()), source_.ReadObject(name));
    }
    return Value::Dict(std::move(module));
  }

  bool IsInModule(const std::string& name) const {
    return !state_.prefix.empty() && name.starts_with(state_.prefix);
  }

  // Throws Error if any of `tensors` lies under `key`, a name that DeepSpeed reserves. The second
  // copies of frozen weights in DeepSpeed's own model files are exempt, since they are no loss.
  void RefuseTensorsUnder(const std::string& key, const Names& tensors) const {
    if (key == "frozen_param_fragments") return;
    for (const std::string& name : tensors) {
      if (name != key && !name.starts_with(key + ".")) continue;
      Fail(ErrorKind::kInvalidArgument,
           {{"To change its name", {Set(Option::kRename)}},
            {"To leave it out", {Set(Option::kExclude)}}},
           "{}: DeepSpeed uses the name {} itself, so the tensor {} has no place.", source_.path(),
           Quoted(key), Quoted(name));
    }
  }

  Value::Entries EngineState(int64_t global_steps) const {
    Names names = state_.others;
    std::erase_if(names, [&](const std::string& name) { return IsInModule(name); });
    const Value nested = BuildNested(NestNames(source_, names), [&](const std::string& name) {
      const std::optional<size_t> tensor = source_.FindTensor(name);
      return tensor ? Reference(*tensor) : source_.ReadObject(name);
    });
    std::erase_if(names, [&](const std::string& name) { return !source_.FindTensor(name); });
    if (!names.empty()) {
      context_.Note(fmt::format("tensors outside {} become the client's state: {}",
                                Quoted(state_.prefix), QuotedList(names)));
    }
    Value::Entries entries;
    for (const auto& [key, value] : EntriesOf(&nested)) {
      if (IsLayoutKey(KeyName(key))) {
        RefuseTensorsUnder(KeyName(key), names);
        context_.Note(fmt::format("DeepSpeed uses the name {} itself, so that entry is left out.",
                                  FormatValue(key)));
      } else {
        entries.emplace_back(key, value);
      }
    }
    const auto supply = [&](const char* key, const Value& value) {
      if (FindField(nested, key) == nullptr) entries.emplace_back(key, value);
    };
    supply("global_steps", global_steps);
    supply("skipped_steps", 0);
    // A job with a scheduler fails on None, so it gets the one entry that DeepSpeed's own
    // schedulers store.
    supply("lr_scheduler", source_.FindObject("global_steps")
                               ? Value()
                               : Value::Dict({{"last_batch_iteration", global_steps - 1}}));
    return entries;
  }

  Value Version() const {
    const Attributes& metadata = source_.contents().metadata;
    const auto found = metadata.find(std::string(kVersionKey));
    return found != metadata.end() && !found->second.empty() ? found->second : kDefaultVersion;
  }

  Value ModelDict(Value::Entries entries, bool for_stage3) const {
    Value::Items shapes;
    for (const Names& members : members_) {
      Value::Entries group;
      for (const std::string& name : members)
        group.emplace_back(name, TorchSize(InfoOf(name).shape));
      shapes.push_back(Value::Dict(std::move(group)));
    }
    Value::Entries shared;
    for (const auto& [name, tensor] : state_.weights) {
      if (OwnerOf(name) != name) shared.emplace_back(name, OwnerOf(name));
    }
    entries.insert(entries.begin(), {{"module", Module(for_stage3)},
                                     {"optimizer", Value()},
                                     {"param_shapes", Value::List(std::move(shapes))},
                                     {"shared_params", Value::Dict(std::move(shared))},
                                     {"dp_world_size", 1},
                                     {"mp_world_size", 1},
                                     {"ds_version", Version()}});
    return Value::Dict(std::move(entries));
  }

  // Returns the hyperparameters that all groups share, because ZeRO stage 3 gives the first group's
  // to all of them.
  Value CommonGroup() const {
    Value::Entries common = groups_.empty() ? Value::Entries() : EntriesOf(groups_.data());
    std::erase_if(common, [&](const auto& entry) {
      return std::ranges::any_of(groups_, [&](const Value& group) {
        return std::ranges::count(EntriesOf(&group), entry) == 0;
      });
    });
    return Value::Dict(std::move(common));
  }

  Value OptimizerDictionary() const {
    // ZeRO stages 1 and 2 silently load no group beyond the last one stored, and the job may have
    // more groups than the source had. So the list is padded to one group per parameter.
    Value::Items groups = groups_;
    groups.resize(std::max(groups.size(), state_.optimized.size()), Value::Dict({}));
    Value::Entries entries = state_.wrapper;
    entries.emplace_back("ds_version", Version());
    entries.emplace_back("param_groups", Value::List(std::move(groups)));
    entries.emplace_back("optimizer_state_dict",
                         Value::Dict({{"state", Value::Dict({{0, CommonState()}})},
                                      {"param_groups", Value::List({CommonGroup()})}}));
    return Value::Dict(std::move(entries));
  }

  void NoteLosses(const Value& all) const {
    Names frozen;
    for (const auto& [name, tensor] : state_.weights) {
      if (!buffers_.contains(name) && !state_.optimized.contains(OwnerOf(name)))
        frozen.push_back(name);
    }
    if (!frozen.empty()) {
      context_.Note(
          "DeepSpeed does not load frozen parameters from a universal checkpoint. They are stored, "
          "but the job must set these itself: " +
          QuotedList(frozen));
    }
    if (NeedsStandIn(all, TrustedClasses()))
      context_.Note(
          "instances of classes that could run code on loading are written as plain dicts.");
  }

  const Source& source_;
  const TrainingState& state_;
  bool is_fresh_;
  const Context& context_;
  // Maps a stored tensor's name in the source to the parameter that has its optimizer state.
  std::map<std::string, std::string> owners_;
  std::vector<Names> members_;  // The names of the parameters in each group.
  Value::Items groups_;
  std::set<std::string> buffers_;
};

}  // namespace

UniversalDicts MakeUniversalDicts(const Source& source, const TrainingState& state, bool is_fresh,
                                  const Context& context) {
  return DictMaker(source, state, is_fresh, context).Run();
}

Value StepValue(const TrainingState& state, double step) {
  if (state.has_integer_step && std::abs(step) < 0x1p53) return static_cast<int64_t>(step);
  const auto tensor = [](DType dtype, auto value) {
    return InlineArray(kTensorTag, dtype, {},
                       std::string(reinterpret_cast<const char*>(&value), sizeof(value)));
  };
  return step <= 0x1p24 ? tensor(DType::kF32, static_cast<float>(step)) : tensor(DType::kF64, step);
}

const std::set<std::string>& TrustedClasses() {
  static const std::set<std::string> classes = {
      "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
      "deepspeed.runtime.fp16.loss_scaler.LossScaler", std::string(kNamespaceClass)};
  return classes;
}

}  // namespace shardkeep::deepspeed
