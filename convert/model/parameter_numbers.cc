#include "convert/model/parameter_numbers.h"

#include <algorithm>
#include <set>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"
#include "convert/model/containers.h"
#include "convert/model/parameter_order.h"

namespace shardkeep {
namespace {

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

// Returns the indices of the trained module's tensors that may be parameters, in the order of its
// state dict. The result is empty if the source does not record that order.
std::vector<size_t> InModelOrder(const Source& source, const StateEntries& entries,
                                 const ModelWeights& weights) {
  const Containers containers(source);
  std::set<std::string> of_model;
  for (const auto& [name, tensor] : weights.tensors) of_model.insert(containers.Of(tensor));
  if (of_model.contains("")) return {};

  std::vector<size_t> order;
  std::set<std::string> seen;
  for (const size_t tensor : containers.order()) {
    const TensorInfo& info = source.tensors()[tensor];
    if (!of_model.contains(containers.Of(tensor)) || entries.contains(info.name)) continue;
    const bool is_statistic =
        info.name.ends_with("running_mean") || info.name.ends_with("running_var");
    if (IsFloat(info.dtype) && !is_statistic &&
        seen.insert(info.alias_of.value_or(info.name)).second) {
      order.push_back(tensor);
    }
  }
  return order;
}

std::optional<NamesByNumber> NamesByOrder(const Source& source, const std::vector<size_t>& order,
                                          const OptimizerState& optimizer) {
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
    for (size_t i = 0; i < numbers[group].size(); ++i)
      names.emplace(numbers[group][i], source.tensors()[order[(*matched)[group][i]]].name);
  }
  return names;
}

}  // namespace

std::optional<NamesByNumber> NamesOfNumbers(const Source& source, const StateEntries& entries,
                                            const ModelWeights& weights,
                                            const OptimizerState& optimizer,
                                            const std::vector<size_t>& usual_order,
                                            const Context& context) {
  const auto is_number = [&](const auto& entry) {
    return ParseDecimal(entry.first) && !weights.tensors.contains(entry.first);
  };
  if (std::ranges::none_of(optimizer.parameters, is_number)) return std::nullopt;

  std::optional<NamesByNumber> names = StoredNames(optimizer.groups);
  const bool by_order = !names;
  if (by_order) {
    const std::vector<size_t> order = InModelOrder(source, entries, weights);
    names = NamesByOrder(source, order.empty() ? usual_order : order, optimizer);
  }
  const auto has_name = [&](const auto& entry) { return names->contains(entry.first); };
  if (!names || !std::ranges::all_of(optimizer.parameters, has_name)) {
    Fail(ErrorKind::kInvalidArgument,
         {{"To give up the optimizer's state instead", {Set(Option::kExclude)}}},
         "{}: the optimizer only numbers its parameters, and their order and shapes do not settle "
         "which weights they are. Save it with names.",
         source.path());
  }
  if (by_order) {
    context.Note(
        "the optimizer only numbers its parameters. They were named on the assumption that each "
        "group keeps the model's order, in which their shapes fit in just one way.");
  }
  return names;
}

}  // namespace shardkeep
