#include "convert/deepspeed/optimizer_names.h"

#include <algorithm>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/deepspeed/small_state.h"
#include "convert/model/parameter_order.h"
#include "convert/names.h"
#include "convert/torch/nesting.h"

namespace shardkeep::deepspeed {
namespace {

// What stands before and after the dot at `dot`.
std::pair<std::string, std::string> SplitAt(const std::string& text, size_t dot) {
  if (dot == std::string::npos) return {text, ""};
  return {text.substr(0, dot), text.substr(dot + 1)};
}

class NameSorter {
 public:
  explicit NameSorter(const Source& source) : source_(source) {}

  OptimizerNames Run() && {
    for (const TensorInfo& tensor : source_.tensors()) Sort(tensor.name, true);
    for (const ObjectInfo& object : source_.objects()) {
      if (!IsFileObject(object)) Sort(object.name, false);
    }
    if (roots_.size() > 1) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: there are several optimizers, under {}. Leave all but one out with --exclude.",
           source_.path(), QuotedList(std::vector(roots_.begin(), roots_.end())));
    }
    for (auto& [number, entries] : groups_)
      names_.groups.push_back(Value::Dict(std::move(entries)));
    return std::move(names_);
  }

 private:
  void Sort(const std::string& name, bool is_tensor) {
    if (!IsOptimizerState(name)) return;
    const bool is_known = SortTorchName(name, is_tensor) || SortOwnName(name, is_tensor);
    // An object such as "args.optimizer" is no optimizer's state.
    if (!is_known && !is_tensor && !IsOptimizerState(NameComponents(name)[0])) return;
    names_.all.insert(name);
    if (!is_known) names_.unknown.push_back(name);
  }

  bool SortTorchName(const std::string& name, bool is_tensor) {
    const std::vector<std::string_view> parts = NameComponents(name);
    const auto section = std::ranges::find_if(
        parts, [](std::string_view part) { return part == "state" || part == "param_groups"; });
    if (section == parts.end()) return false;
    const std::string root = name.substr(0, section->data() - name.data());
    // In optimizer.exp_avg.state.weight, "state" is a module's name.
    if (!IsOptimizerState(root + "state") || root.starts_with("optimizer.master.") ||
        root.find("exp_avg") != std::string::npos) {
      return false;
    }
    roots_.insert(root);
    const std::string rest = SplitAt(name, name.find('.', root.size())).second;
    return *section == "state" ? SortState(name, rest) : !is_tensor && SortGroup(name, rest);
  }

  bool SortState(const std::string& name, const std::string& rest) {
    if (rest == "step") {
      names_.step = name;
      return true;
    }
    const auto is_key = [](const std::string& word) {
      return word == "param" || word == "fp32_param" || word == "step" ||
             word.starts_with("exp_avg");
    };
    auto [parameter, key] = SplitAt(rest, rest.rfind('.'));
    if (const auto split = SplitAt(rest, rest.find('.')); !is_key(key) && is_key(split.first))
      std::tie(key, parameter) = split;
    if (key.empty() || parameter.empty()) return false;
    names_.parameters[parameter][key] = name;
    return true;
  }

  bool SortGroup(const std::string& name, const std::string& rest) {
    const Value value = source_.ReadObject(name);
    if (rest.empty()) {
      names_.groups = ItemsOf(&value);
      return true;
    }
    const auto [digits, key] = SplitAt(rest, rest.find('.'));
    const std::optional<int64_t> number = ParseDecimal(digits);
    if (!number || key.empty()) return false;
    groups_[*number].emplace_back(key, value);
    return true;
  }

  bool SortOwnName(const std::string& name, bool is_tensor) {
    const auto [root, rest] = SplitAt(name, name.find('.'));
    const auto [key, parameter] = SplitAt(rest, rest.find('.'));
    if (root != "optimizer" || key.empty() || key == "param_groups") return false;
    if (rest == "step") {
      names_.step = name;
    } else if (is_tensor && !parameter.empty()) {
      names_.parameters[parameter][key] = name;
    } else if (!is_tensor && parameter.empty() && !IsWrapperLayoutKey(key)) {
      names_.wrapper.emplace_back(key, source_.ReadObject(name));
    } else {
      return false;
    }
    return true;
  }

  const Source& source_;
  OptimizerNames names_;
  std::set<std::string> roots_;
  std::map<int64_t, Value::Entries> groups_;
};

using NamesByNumber = std::map<std::string, std::string>;

std::optional<NamesByNumber> StoredNames(const Value::Items& groups) {
  NamesByNumber names;
  for (const Value& group : groups) {
    const Value::Items& numbers = ItemsOf(FindField(group, "params"));
    const Value::Items& stored = ItemsOf(FindField(group, "param_names"));
    if (stored.size() != numbers.size()) return std::nullopt;
    for (size_t i = 0; i < numbers.size(); ++i)
      names.emplace(KeyName(numbers[i]), KeyName(stored[i]));
  }
  return names;
}

// The weights that may be parameters, as the model's state dict had them. Empty if that is unknown.
std::vector<size_t> InModelOrder(const Source& source,
                                 const std::map<std::string, size_t>& weights) {
  std::vector<std::string> names;
  names.reserve(weights.size());
  for (const auto& [name, tensor] : weights) names.push_back(source.tensors()[tensor].name);
  std::vector<size_t> order;
  std::set<std::string> seen;
  bool is_known = true;
  ForEachLeaf(NestNames(source, names), [&](const std::string& name, const Value::Items& keys) {
    is_known = is_known && keys.size() > 1;
    const size_t tensor = source.TensorIndex(name);
    const TensorInfo& info = source.tensors()[tensor];
    const bool is_statistic = name.ends_with("running_mean") || name.ends_with("running_var");
    if (IsFloat(info.dtype) && !is_statistic && seen.insert(info.alias_of.value_or(name)).second)
      order.push_back(tensor);
  });
  return is_known ? order : std::vector<size_t>();
}

std::optional<NamesByNumber> NamesByOrder(const Source& source, size_t prefix_size,
                                          const std::vector<size_t>& order,
                                          const OptimizerNames& optimizer) {
  std::vector<std::vector<std::string>> numbers;
  OrderProblem problem{.sizes = std::vector<int64_t>(order.size(), 1)};
  for (const Value& group : optimizer.groups) {
    numbers.emplace_back();
    for (const Value& number : ItemsOf(FindField(group, "params")))
      numbers.back().push_back(KeyName(number));
    problem.group_sizes.push_back(std::ssize(numbers.back()));
  }
  problem.fits = [&](size_t tensor, size_t group, int64_t place) {
    const auto state = optimizer.parameters.find(numbers[group][place]);
    return state == optimizer.parameters.end() ||
           std::ranges::any_of(state->second, [&](const auto& entry) {
             const std::optional<size_t> found = source.FindTensor(entry.second);
             return found && entry.first != "step" &&
                    source.tensors()[*found].shape == source.tensors()[order[tensor]].shape;
           });
  };
  const auto matched = FindOnlyOrder(problem);
  if (!matched) return std::nullopt;
  NamesByNumber names;
  for (size_t group = 0; group < numbers.size(); ++group) {
    for (size_t i = 0; i < numbers[group].size(); ++i) {
      names.emplace(numbers[group][i],
                    source.tensors()[order[(*matched)[group][i]]].name.substr(prefix_size));
    }
  }
  return names;
}

void Renumber(const NamesByNumber& names, OptimizerNames& optimizer) {
  for (auto& [number, entries] : std::exchange(optimizer.parameters, {}))
    optimizer.parameters.emplace(names.at(number), std::move(entries));
  for (Value& group : optimizer.groups) {
    Value::Items members;
    for (const Value& number : ItemsOf(FindField(group, "params")))
      members.emplace_back(names.at(KeyName(number)));
    group = WithParams(group, std::move(members));
  }
}

}  // namespace

OptimizerNames FindOptimizerNames(const Source& source) { return NameSorter(source).Run(); }

void NameParameters(const Source& source, const std::string& prefix,
                    const std::map<std::string, size_t>& weights, OptimizerNames& optimizer,
                    const Context& context) {
  NameParameters(source, prefix, weights, {}, optimizer, context);
}

void NameParameters(const Source& source, const std::string& prefix,
                    const std::map<std::string, size_t>& weights,
                    const std::vector<size_t>& usual_order, OptimizerNames& optimizer,
                    const Context& context) {
  const auto is_number = [&](const auto& entry) {
    return ParseDecimal(entry.first) && !weights.contains(entry.first);
  };
  if (std::ranges::none_of(optimizer.parameters, is_number)) return;
  std::optional<NamesByNumber> names = StoredNames(optimizer.groups);
  const bool by_order = !names;
  if (by_order) {
    const std::vector<size_t> order = InModelOrder(source, weights);
    names = NamesByOrder(source, prefix.size(), order.empty() ? usual_order : order, optimizer);
  }
  if (!names || !std::ranges::all_of(optimizer.parameters, [&](const auto& entry) {
        return names->contains(entry.first);
      })) {
    Fail(ErrorKind::kInvalidArgument,
         "{}: the optimizer only numbers its parameters, and their order and shapes do not settle "
         "which weights they are. Save it with names, or leave its state out with --exclude.",
         source.path());
  }
  Renumber(*names, optimizer);
  if (by_order) {
    context.Note(
        "the optimizer only numbers its parameters. They were named on the assumption that each "
        "group keeps the model's order, in which their shapes fit in just one way.");
  }
}

}  // namespace shardkeep::deepspeed
