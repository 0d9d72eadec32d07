#include "convert/translate/hyperparameters.h"

#include <map>
#include <string>

#include "convert/megatron/arguments.h"
#include "convert/names.h"
#include "convert/pickle/python.h"
#include "convert/translate/arguments.h"
#include "convert/translate/small_reads.h"

namespace shardkeep {
namespace {

using megatron::ObjectOrNone;

// They are one list, or else taken apart as "<optimizer>.param_groups.<group>.<field>".
Value::Items ParameterGroups(const Source& source) {
  std::map<std::string, Value::Entries> fields;
  for (const ObjectInfo& object : source.objects()) {
    if (!IsOptimizerState(object.name) || object.name.find(".param_groups") == std::string::npos)
      continue;
    const Value value = ObjectOrNone(source, object.name);
    if (object.name.ends_with(".param_groups") && IsSequence(value)) return value.items();
    const size_t dot = object.name.rfind('.');
    fields[object.name.substr(0, dot)].emplace_back(object.name.substr(dot + 1), value);
  }
  Value::Items groups;
  for (const auto& [group, entries] : fields) groups.push_back(Value::Dict(entries));
  return groups;
}

}  // namespace

std::optional<int64_t> StoredOptimizerStep(const Source& source) {
  if (const auto step = CountIn(ObjectOrNone(source, "optimizer.step"))) return step;
  // With experts, Megatron has several optimizers, by number.
  const Value all = ObjectOrNone(source, "optimizer");
  const bool is_chain = all.kind() == Value::Kind::kDict && !all.entries().empty() &&
                        all.entries()[0].first == Value(0);
  const Variables objects = {{"optimizer", is_chain ? all.entries()[0].second : all}};
  return CountIn(Evaluate("optimizer['optimizer']['param_groups'][0]['step']", objects));
}

Variables AdamArgs(const Source& source) {
  const Assignments arguments = {{"lr", "group['lr']"},
                                 {"adam_beta1", "group['betas'][0]"},
                                 {"adam_beta2", "group['betas'][1]"},
                                 {"adam_eps", "group['eps']"},
                                 {"weight_decay", "group['weight_decay']"}};
  Variables args;
  for (const Value& group : ParameterGroups(source)) {
    for (const auto& [name, value] : EvaluateAll(arguments, {{"group", group}})) {
      if (!FloatOf(&value)) continue;
      Value& known = args.emplace(name, value).first->second;
      if (name == "weight_decay" && FloatOf(&value) > FloatOf(&known)) known = value;
    }
  }
  return args;
}

}  // namespace shardkeep
