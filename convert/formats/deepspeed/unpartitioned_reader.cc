#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "ckpt/memory/cast.h"
#include "convert/formats/deepspeed/master_check.h"
#include "convert/formats/deepspeed/readers.h"
#include "convert/formats/deepspeed/small_state.h"
#include "convert/formats/torch/flatten.h"
#include "convert/model/parameter_order.h"

namespace shardkeep::deepspeed {
namespace {

struct Weights {
  std::string name;
  const StoredArray* array = nullptr;
};

// One of the things that the optimizer updates: a parameter, or the flat buffer of a whole group.
struct Slot {
  int64_t number = 0;
  const StoredArray* master = nullptr;
  std::optional<std::string> stored_name;
  Group parameters;
};

class UnpartitionedReader {
 public:
  UnpartitionedReader(Assembly& assembly, const std::string& prefix, const ModelStates& states,
                      const Value& optimizer)
      : assembly_(assembly),
        prefix_(prefix),
        file_(states.file),
        wrapper_(optimizer),
        is_flat_(FindField(optimizer, "fp32_groups_flat") != nullptr),
        base_(IsWrapped() ? FindField(optimizer, "optimizer_state_dict") : &optimizer) {}

  // Adds the optimizer state under the parameters' names. Returns false, and adds nothing, unless
  // those names are certain.
  bool Read() {
    ListWeights();
    if (!ListSlots() || !(UseStoredNames() || MatchByOrder())) return false;
    std::vector<std::vector<std::string>> names;
    for (const std::vector<Slot>& group : slots_) {
      for (const Slot& slot : group) {
        AddSlot(slot);
        names.push_back(NamesOf({slot.parameters})[0]);
      }
    }
    scalars_.AddTo(assembly_, prefix_);
    AddParamGroups(assembly_, prefix_, base_.groups, names, file_);
    if (IsWrapped()) AddWrapperState(assembly_, prefix_, wrapper_, file_);
    return true;
  }

 private:
  bool IsWrapped() const { return FindField(wrapper_, "optimizer_state_dict") != nullptr; }

  // Lists the module's tensors that may be parameters, each under its first name.
  void ListWeights() {
    const std::set<std::string> buffers = BufferNames(file_);
    std::set<StoredArray> seen;
    for (const auto& [key, value] : EntriesOf(FindField(file_.root, "module"))) {
      const std::string name = KeyName(key);
      const StoredArray* array = file_.ArrayOf(&value);
      if (array && IsCastable(array->dtype) && !buffers.contains(name) &&
          seen.insert(*array).second)
        weights_.push_back({name, array});
    }
  }

  bool ListSlots() {
    const Value::Items& masters =
        ItemsOf(FindField(wrapper_, is_flat_ ? "fp32_groups_flat" : "fp32_groups"));
    if ((is_flat_ || !masters.empty()) && masters.size() != base_.groups.size()) return false;
    int64_t number = 0;
    for (size_t group = 0; group < base_.groups.size(); ++group) {
      const Value::Items& numbers = ItemsOf(FindField(base_.groups[group], "params"));
      const Value::Items& names = ItemsOf(FindField(base_.groups[group], "param_names"));
      Value::Items own_masters;
      if (!masters.empty())
        own_masters = is_flat_ ? Value::Items{masters[group]} : ItemsOf(&masters[group]);
      if (!masters.empty() && own_masters.size() != numbers.size()) return false;
      slots_.emplace_back();
      for (size_t i = 0; i < numbers.size(); ++i) {
        Slot slot{.number = number++};
        if (!masters.empty()) slot.master = file_.ArrayOf(&own_masters[i]);
        if (IntOf(&numbers[i]) != slot.number || (!masters.empty() && !slot.master)) return false;
        if (!is_flat_ && names.size() == numbers.size()) slot.stored_name = StringOf(&names[i]);
        slots_.back().push_back(std::move(slot));
      }
    }
    return !slots_.empty();
  }

  bool UseStoredNames() {
    std::map<std::string, Dims> shapes;
    for (const Weights& weights : weights_) shapes.emplace(weights.name, weights.array->shape);
    for (std::vector<Slot>& group : slots_) {
      for (Slot& slot : group) {
        const auto found = shapes.find(slot.stored_name.value_or(""));
        if (found == shapes.end()) return false;
        slot.parameters = {{found->first, found->second}};
        shapes.erase(found);
      }
    }
    return true;
  }

  bool Fits(const StoredArray& weights, size_t group, int64_t place) const {
    const Slot& slot = slots_[group][is_flat_ ? 0 : place];
    if (slot.master != nullptr) {
      return (is_flat_ || slot.master->shape == weights.shape) &&
             SampleAgrees(assembly_.files(), weights, 0, *slot.master, is_flat_ ? place : 0)
                 .value_or(true);
    }
    const Value::Entries& state = base_.StateOf(slot.number);
    return state.empty() || std::ranges::any_of(state, [&](const auto& entry) {
             const StoredArray* array = file_.ArrayOf(&entry.second);
             return array != nullptr && entry.first != Value("step") &&
                    array->shape == weights.shape;
           });
  }

  bool MatchByOrder() {
    OrderProblem problem;
    for (const Weights& weights : weights_)
      problem.sizes.push_back(is_flat_ ? ElementCount(weights.array->shape) : 1);
    for (const std::vector<Slot>& group : slots_)
      problem.group_sizes.push_back(is_flat_ ? ElementCount(group[0].master->shape) : group.size());
    problem.fits = [this](size_t tensor, size_t group, int64_t place) {
      return Fits(*weights_[tensor].array, group, place);
    };
    const auto order = FindOnlyOrder(problem);
    if (!order) return false;
    for (size_t group = 0; group < slots_.size(); ++group) {
      for (Slot& slot : slots_[group]) slot.parameters.clear();
      for (size_t i = 0; i < (*order)[group].size(); ++i) {
        const Weights& weights = weights_[(*order)[group][i]];
        slots_[group][is_flat_ ? 0 : i].parameters.push_back({weights.name, weights.array->shape});
      }
    }
    return true;
  }

  // Adds `array` as the state `key` of the parameters of `slot`. Returns false, and adds nothing,
  // unless it has one float for each of their elements.
  bool AddArray(const Slot& slot, const std::string& key, const StoredArray* array) {
    if (array == nullptr || !IsCastable(array->dtype)) return false;
    std::vector<StoredTensor> tensors;
    if (!is_flat_ && array->shape == slot.parameters[0].shape) {
      tensors = {WholeOf(*array)};
    } else if (is_flat_ && !FindMisfit(slot.parameters, Partitioning::kByGroup, {array, 1})) {
      tensors = JoinPartitions(slot.parameters, Partitioning::kByGroup, {array, 1});
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      assembly_.AddTensor(NameOf(key, slot.parameters[i]), tensors[i].dtype, tensors[i].shape,
                          tensors[i].chunks());
    }
    return !tensors.empty();
  }

  void AddSlot(const Slot& slot) {
    AddArray(slot, "master", slot.master);
    Value::Entries state = base_.StateOf(slot.number);
    if (const Value* step = base_.GroupStepOf(slot.number))
      state.emplace(state.begin(), "step", *step);
    for (const auto& [stored_key, value] : state) {
      const std::string key = KeyName(stored_key);
      if (key != "step" && AddArray(slot, key, file_.ArrayOf(&value))) continue;
      if (key == "step") scalars_.SetStepKind(value);
      const std::optional<Value> scalar = ScalarOf(key, value, file_, assembly_.files());
      for (const Parameter& parameter : slot.parameters) {
        scalar ? scalars_.Set(key, parameter.name, *scalar)
               : assembly_.LeaveOut(NameOf(key, parameter), "it is not one float for each element");
      }
    }
  }

  std::string NameOf(const std::string& key, const Parameter& parameter) const {
    return fmt::format("{}optimizer.{}.{}", prefix_, key, parameter.name);
  }

  Assembly& assembly_;
  const std::string& prefix_;
  const TorchFile& file_;
  const Value& wrapper_;
  bool is_flat_;
  OptimizerDict base_;
  std::vector<Weights> weights_;
  std::vector<std::vector<Slot>> slots_;  // The slots of each parameter group.
  Scalars scalars_;
};

}  // namespace

void ReadUnpartitioned(const Tag& tag, const std::string& prefix, const ModelStates& states) {
  const Value& root = states.file.root;
  AddWeights(tag, prefix, states, {}, IntOf(FindField(root, "dp_world_size")).value_or(1));
  const Value* optimizer = FindField(root, "optimizer");
  if (EntriesOf(optimizer).empty()) return;
  if (UnpartitionedReader(tag.assembly(), prefix, states, *optimizer).Read()) return;
  AddState(tag.assembly(), prefix + "optimizer", *optimizer, states.file);
  tag.assembly().context().Note(
      fmt::format("{}: the optimizer only numbers its parameters, and they could be the model's in "
                  "more than one way or in none. So its state keeps the numbers for names.",
                  states.file.path));
}

}  // namespace shardkeep::deepspeed
