#include "convert/model/optimizer_state.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "ckpt/stream/stream.h"
#include "convert/containers/pickle/python.h"
#include "convert/containers/torch/scalars.h"
#include "convert/model/parameter_numbers.h"
#include "convert/model/words.h"

namespace shardkeep {
namespace {

// Puts parameter groups together again. They are stored as one list, or taken apart by number, or
// by parameter as DCP's flatten_optimizer_state_dict leaves them.
class GroupJoiner {
 public:
  // Adds the stored `value` whose name has `key` after "param_groups.". Returns false if `key` has
  // none of the three forms.
  bool Add(const std::string& key, const Value& value) {
    const Words words(key);
    const std::optional<int64_t> number = ParseDecimal(words[0]);
    if (key.empty()) {
      whole_ = ItemsOf(&value);
    } else if (number && words.size() == 1) {
      by_number_[*number] = EntriesOf(&value);
    } else if (number && words.size() == 2) {
      by_number_[*number].emplace_back(std::string(words[1]), value);
    } else if (words.size() > 1) {
      by_parameter_[std::string(words.Between(0, words.size() - 1))].emplace_back(
          std::string(words.back()), value);
    } else {
      return false;
    }
    return true;
  }

  Value::Items Finish() && {
    Value::Items groups = std::move(whole_);
    for (auto& [number, fields] : by_number_) groups.push_back(Value::Dict(std::move(fields)));
    std::vector<std::pair<Value::Entries, Value::Items>> alike;
    for (auto& [parameter, fields] : by_parameter_) {
      std::erase_if(fields, [](const auto& field) { return field.first == Value("params"); });
      auto group = std::ranges::find(alike, fields, [](const auto& each) { return each.first; });
      if (group == alike.end()) group = alike.emplace(group, fields, Value::Items());
      group->second.emplace_back(parameter);
    }
    for (auto& [fields, members] : alike) {
      fields.emplace_back("params", Value::List(std::move(members)));
      groups.push_back(Value::Dict(std::move(fields)));
    }
    return groups;
  }

 private:
  Value::Items whole_;
  std::map<int64_t, Value::Entries> by_number_;
  std::map<std::string, Value::Entries> by_parameter_;
};

// Returns the value of the hyperparameter `name`, which is an object or a tensor of one element. A
// capturable optimizer keeps its learning rate in such a tensor.
std::optional<Value> ReadHyperparameter(const Source& source, const std::string& name) {
  if (source.FindObject(name)) return source.ReadObject(name);
  const std::optional<size_t> index = source.FindTensor(name);
  if (!index || ElementCount(source.tensors()[*index].shape) != 1) return std::nullopt;
  const TensorInfo& tensor = source.tensors()[*index];
  return ScalarFromBytes(tensor.dtype, ReadBox(source, *index, WholeBox(tensor.shape)));
}

std::string CommonKey(const std::string& key) {
  if (IsMasterWord(key)) return std::string(kMasterStateKey);
  return IsRemainderWord(key) ? std::string(kRemainderStateKey) : key;
}

void RequireOneOptimizer(const Source& source, const StateEntries& entries) {
  std::set<std::string> roots;
  for (const auto& [name, entry] : entries) {
    const bool is_chained = entry.root.starts_with("chained_");
    const bool counts = entry.kind == StateEntry::Kind::kOfGroups ||
                        (entry.kind == StateEntry::Kind::kOfParameter && !is_chained);
    if (counts) roots.insert(entry.root);
  }
  if (roots.size() <= 1) return;
  Fail(ErrorKind::kInvalidArgument,
       {{"To leave the others out, and give up their state", {Set(Option::kExclude)}}},
       "{}: there are several optimizers, under {}. Only one can be converted.", source.path(),
       QuotedList(std::vector(roots.begin(), roots.end())));
}

// An optimizer may know the weights under other wrappers than the state dict does. Returns the
// prefix whose removal turns the most of its parameter names into names of `weights`, or the
// weights' own wrapper if no prefix does.
std::string OptimizerWrapper(const OptimizerState& optimizer, const ModelWeights& weights) {
  std::map<std::string, size_t> counts;
  for (const auto& [parameter, keys] : optimizer.parameters) {
    const std::string plain = WithoutTorchWrappers(parameter);
    const Words words(plain);
    for (size_t i = 0; i < words.size(); ++i) {
      if (weights.tensors.contains(std::string(words.From(i))))
        ++counts[std::string(words.Before(i))];
    }
  }
  if (counts.empty()) return weights.wrapper;
  return std::ranges::max_element(counts, {}, [](const auto& each) { return each.second; })->first;
}

// Renames the parameters of `optimizer`, in its state and in its groups. `rename` returns the new
// name for an old one.
template <typename Renamer>
void RenameParameters(OptimizerState& optimizer, const Renamer& rename) {
  for (auto& [parameter, keys] : std::exchange(optimizer.parameters, {})) {
    optimizer.parameters[rename(parameter)].merge(keys);
    // The keys that are left were stored twice for one parameter.
    for (const auto& [key, name] : keys) optimizer.unknown.push_back(name);
  }
  for (Value& group : optimizer.groups) {
    Value::Entries fields = EntriesOf(&group);
    for (auto& [key, value] : fields) {
      if (key != Value("params")) continue;
      Value::Items members;
      for (const Value& member : ItemsOf(&value)) members.emplace_back(rename(KeyName(member)));
      value = Value::List(std::move(members));
    }
    group = Value::Dict(std::move(fields));
  }
}

}  // namespace

OptimizerState GatherOptimizerState(const Source& source, const StateEntries& entries,
                                    const ModelWeights& weights,
                                    const std::vector<size_t>& usual_order,
                                    const Context& context) {
  RequireOneOptimizer(source, entries);
  OptimizerState optimizer;
  GroupJoiner groups;
  for (const auto& [name, entry] : entries) {
    const bool is_object = source.FindObject(name).has_value();
    bool is_known = is_object || source.FindTensor(name);
    if (is_known && entry.kind == StateEntry::Kind::kOfParameter) {
      is_known = optimizer.parameters[entry.parameter].emplace(CommonKey(entry.key), name).second;
    } else if (is_known && entry.kind == StateEntry::Kind::kOfGroups) {
      const std::optional<Value> value = ReadHyperparameter(source, name);
      is_known = value && groups.Add(entry.key, *value);
    } else if (is_known && entry.key == "step") {
      optimizer.step = name;
    } else {
      is_known = is_object && !entry.key.empty() && entry.key.find('.') == std::string::npos &&
                 optimizer.settings.emplace(entry.key, name).second;
    }
    if (!is_known) optimizer.unknown.push_back(name);
  }
  optimizer.groups = std::move(groups).Finish();

  if (const auto names = NamesOfNumbers(source, entries, weights, optimizer, usual_order, context))
    RenameParameters(optimizer, [&](const std::string& number) { return names->at(number); });
  const std::string wrapper = OptimizerWrapper(optimizer, weights);
  RenameParameters(optimizer, [&](const std::string& parameter) {
    const std::string plain = WithoutTorchWrappers(parameter);
    return plain.starts_with(wrapper) ? plain.substr(wrapper.size()) : plain;
  });
  return optimizer;
}

}  // namespace shardkeep
