#include "convert/formats/deepspeed/small_state.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ckpt/base/text.h"
#include "convert/formats/deepspeed/tag.h"
#include "convert/formats/torch/flatten.h"

namespace shardkeep::deepspeed {
namespace {

void AddSmall(Assembly& assembly, const std::string& name, const Value& value,
              const TorchFile& file) {
  constexpr double kMaxElements = 1 << 16;
  if (ElementsIn(value, file) > kMaxElements) {
    assembly.LeaveOut(name, "it holds large tensors that belong to no parameter");
  } else {
    assembly.AddObject(name, WithTensorsInline(value, file, assembly.files()));
  }
}

}  // namespace

OptimizerDict::OptimizerDict(const Value* dict) : groups(ItemsOf(FieldOf(dict, "param_groups"))) {
  for (const auto& [key, state] : EntriesOf(FieldOf(dict, "state"))) {
    if (const std::optional<int64_t> number = IntOf(&key)) states.emplace(*number, state);
  }
  for (const Value& group : groups) {
    const Value* step = FindField(group, "step");
    if (step == nullptr) continue;
    for (const Value& parameter : ItemsOf(FindField(group, "params")))
      group_steps.emplace(IntOf(&parameter).value_or(-1), *step);
  }
}

const Value::Entries& OptimizerDict::StateOf(int64_t parameter) const {
  const auto found = states.find(parameter);
  return EntriesOf(found != states.end() ? &found->second : nullptr);
}

const Value* OptimizerDict::GroupStepOf(int64_t parameter) const {
  const auto found = group_steps.find(parameter);
  return found != group_steps.end() ? &found->second : nullptr;
}

void Scalars::Set(const std::string& key, const std::string& parameter, const Value& value) {
  values_[key].insert_or_assign(parameter, value);
}

void Scalars::AddTo(Assembly& assembly, const std::string& prefix) const {
  for (const auto& [key, by_name] : values_) {
    const Value& first = by_name.begin()->second;
    const bool agree =
        std::ranges::all_of(by_name, [&](const auto& entry) { return entry.second == first; });
    assembly.AddObject(std::string(prefix).append("optimizer.").append(key),
                       agree ? first : Value::Dict({by_name.begin(), by_name.end()}));
    if (key != "step" && (!agree || first != Value()))
      assembly.SetMetadata(std::string(kScalarKeyPrefix) + key, "true");
  }
  if (has_integer_step_) assembly.SetMetadata(std::string(kIntegerStepKey), "true");
}

Value WithParams(const Value& group, Value::Items params) {
  Value::Entries entries = EntriesOf(&group);
  std::erase_if(entries, [](const auto& entry) { return entry.first == Value("params"); });
  entries.emplace_back("params", Value::List(std::move(params)));
  return Value::Dict(std::move(entries));
}

void AddParamGroups(Assembly& assembly, const std::string& prefix, const Value::Items& groups,
                    const std::vector<std::vector<std::string>>& names, const TorchFile& file) {
  Value::Items named_groups;
  std::set<int64_t> seen;
  for (const Value& group : groups) {
    if (FindField(group, "params") == nullptr) continue;
    Value::Items members;
    for (const Value& parameter : ItemsOf(FindField(group, "params"))) {
      const int64_t number = IntOf(&parameter).value_or(-1);
      if (number < 0 || number >= std::ssize(names) || !seen.insert(number).second)
        FailMalformed(file, "its parameter groups are not those of the model's file");
      members.insert(members.end(), names[number].begin(), names[number].end());
    }
    named_groups.push_back(WithParams(group, std::move(members)));
  }
  if (named_groups.empty()) return;
  AddSmall(assembly, prefix + "optimizer.param_groups", Value::List(std::move(named_groups)), file);
}

bool IsWrapperLayoutKey(std::string_view key) {
  static const std::set<std::string_view> keys = {"base_optimizer_state",
                                                  "base_optimizer_state_step",
                                                  "ds_version",
                                                  "ds_zero_partition_groups",
                                                  "fp32_flat_groups",
                                                  "fp32_groups",
                                                  "fp32_groups_flat",
                                                  "group_paddings",
                                                  "optimizer_state_dict",
                                                  "param_alignment_paddings",
                                                  "param_groups",
                                                  "param_slice_mappings",
                                                  "partition_count",
                                                  "single_partition_of_fp32_groups",
                                                  "state",
                                                  "universal_checkpoint_info",
                                                  "zero_stage"};
  return keys.contains(key);
}

void AddWrapperState(Assembly& assembly, const std::string& prefix, const Value& wrapper,
                     const TorchFile& file) {
  for (const auto& [key, value] : EntriesOf(&wrapper)) {
    const std::optional<std::string> name = StringOf(&key);
    if (name && !IsWrapperLayoutKey(*name))
      AddSmall(assembly, prefix + "optimizer." + *name, value, file);
  }
}

Nesting AddEntry(Assembly& assembly, const std::string& name, const Value& value,
                 const TorchFile& file) {
  std::set<std::string> whole;
  if (ElementsIn(value, file) == 0) whole.insert(name);
  return AddState(assembly, name, value, file, whole);
}

bool IsLayoutKey(std::string_view key) {
  static const std::set<std::string_view> keys = {"buffer_names",
                                                  "checkpoint_parallel_dimensions",
                                                  "dp_world_size",
                                                  "ds_version",
                                                  "frozen_param_shapes",
                                                  "frozen_param_fragments",
                                                  "module",
                                                  "mp_world_size",
                                                  "optimizer",
                                                  "param_shapes",
                                                  "shared_params",
                                                  "universal_checkpoint_info"};
  return keys.contains(key);
}

void AddEngineState(Assembly& assembly, const std::string& prefix, const TorchFile& file) {
  Nesting nesting{.kind = Nesting::Kind::kDict};
  for (const auto& [key, value] : EntriesOf(&file.root)) {
    const std::string name = KeyName(key);
    if (IsLayoutKey(name) || value.kind() == Value::Kind::kNull) continue;
    // A client's entry must not pass for weights.
    const std::string own_name = name == "model" ? "client.model" : name;
    nesting.children.push_back(AddEntry(assembly, prefix + own_name, value, file));
    nesting.children.back().key = own_name;
  }
  const auto is_nested = [](const Nesting& child) { return child.kind != Nesting::Kind::kLeaf; };
  if (prefix.empty() && std::ranges::any_of(nesting.children, is_nested))
    assembly.SetMetadata(std::string(kNestingKey), EncodeNesting(nesting));
  assembly.SetMetadata(std::string(kVersionKey),
                       StringOf(FindField(file.root, "ds_version")).value_or(""));
}

}  // namespace shardkeep::deepspeed
