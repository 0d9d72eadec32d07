#include "convert/expected/rule_weights.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "ckpt/base/fail.h"
#include "ckpt/base/text.h"
#include "convert/containers/pickle/python.h"
#include "convert/expected/library_names.h"

namespace shardkeep {
namespace {

// The counts of layers and experts come from a file. This bound, far above any real model, limits
// the size of the list that they can make us build.
constexpr int64_t kMostExpectedWeights = 1 << 18;

std::optional<int64_t> SizeBy(const std::string& expression, const Variables& variables) {
  const Value size = Evaluate(expression, variables);
  if (size.kind() != Value::Kind::kInt || size.AsInt() < 0) return std::nullopt;
  return size.AsInt();
}

// Replaces each of `names` that has the placeholder for `noun`, such as "{layer}", by `count` names
// with numbers in its place. Returns false if there are such names and `count` is not known.
bool Expand(std::vector<std::string>& names, std::string_view noun, std::optional<int64_t> count,
            const std::string& path) {
  const std::string placeholder = fmt::format("{{{}}}", noun);
  for (const std::string& name : std::exchange(names, {})) {
    const size_t at = name.find(placeholder);
    if (at == std::string::npos) {
      names.push_back(name);
      continue;
    }
    if (!count) return false;
    if (*count > kMostExpectedWeights - std::ssize(names)) {
      Fail(ErrorKind::kInvalidArgument,
           "{}: config.json describes {}, and so more than {}. Correct its counts of layers and "
           "experts.",
           path, Counted(*count, noun), Counted(kMostExpectedWeights, "weight"));
    }
    for (int64_t i = 0; i < *count; ++i)
      names.push_back(std::string(name).replace(at, placeholder.size(), std::to_string(i)));
  }
  return true;
}

std::optional<WeightList> WeightsOfClass(const Rules& rules, Variables variables,
                                         const std::string& architecture, const std::string& prefix,
                                         const std::string& path) {
  variables["architecture"] = architecture;
  variables["task"] = architecture.substr(std::min(architecture.rfind("For"), architecture.size()));
  for (const Variables given = variables; const auto& [name, expression] : rules.expected.sizes)
    variables[name] = Evaluate(expression, given);
  if (!Holds(rules.expected.when, variables)) return std::nullopt;

  WeightList list{.origin = fmt::format("the {} rules", Quoted(rules.name)),
                  .architecture = architecture,
                  .has_head = std::ranges::count(rules.expected.classes, architecture) > 0};
  std::set<std::string> listed;
  for (const ExpectedWeight& weight : rules.expected.weights) {
    // The first entry for a name decides, so that a rule file can override the one that it extends.
    std::vector<std::string> names = weight.names;
    std::erase_if(names, [&](const std::string& name) { return !listed.insert(name).second; });
    if (!Holds(weight.when, variables)) continue;
    Dims shape;
    for (const std::string& expression : weight.shape) {
      const std::optional<int64_t> size = SizeBy(expression, variables);
      if (!size) return std::nullopt;
      shape.push_back(*size);
    }
    if (!Expand(names, "layer", SizeBy(weight.layers, variables), path) ||
        !Expand(names, "expert", SizeBy("experts", variables), path)) {
      return std::nullopt;
    }
    const bool is_optional = Holds(weight.optional, variables);
    for (const std::string& name : names) {
      list.weights.push_back({weight.is_head ? name : prefix + name, DType::kF32, shape});
      if (is_optional) list.optional.insert(list.weights.back().name);
    }
  }
  return list;
}

}  // namespace

std::vector<WeightList> ExpectedByRules(const Rules& rules, const ModelConfig& config,
                                        const std::string& prefix, const std::string& path) {
  if (rules.expected.weights.empty()) return {};
  Variables variables = config.values;
  const size_t labels = EntriesOf(config.Find("id2label")).size();
  if (labels > 0 || !variables.contains("num_labels"))
    variables["num_labels"] = labels > 0 ? labels : 2;

  const std::string named = ArchitectureOf(config);
  std::vector<WeightList> lists;
  for (const std::string& each : named.empty() ? rules.expected.classes : std::vector{named}) {
    if (std::optional<WeightList> list = WeightsOfClass(rules, variables, each, prefix, path))
      lists.push_back(std::move(*list));
  }
  return lists;
}

}  // namespace shardkeep
