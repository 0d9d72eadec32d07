// Reads what a DeepSpeed checkpoint holds besides weights and moments, such as step counts,
// parameter groups and the scheduler.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "convert/containers/pickle/python.h"
#include "convert/containers/stored/assembly.h"
#include "convert/containers/torch/nesting.h"
#include "convert/containers/torch/scalars.h"
#include "convert/containers/torch/torch_file.h"

namespace shardkeep::deepspeed {

// The entry of `Contents::metadata` for the version of DeepSpeed that saved a checkpoint.
inline constexpr std::string_view kVersionKey = "deepspeed.version";

// `Contents::metadata` has this entry if the optimizer stored its step count as an integer, and not
// as a tensor.
inline constexpr std::string_view kIntegerStepKey = "deepspeed.integer_step";
// The entry <kScalarKeyPrefix><key> of `Contents::metadata` says that the object optimizer.<key> is
// a number that the optimizer keeps for each parameter, and not a setting of DeepSpeed's wrapper.
inline constexpr std::string_view kScalarKeyPrefix = "deepspeed.scalar.";

// The state dict of a torch.optim.Optimizer, whose parameters are numbered.
struct OptimizerDict {
  explicit OptimizerDict(const Value* dict);

  const Value::Entries& StateOf(int64_t parameter) const;
  // Returns the "step" of the group that `parameter` is in, or null. Some optimizers count steps by
  // group, and not by parameter.
  const Value* GroupStepOf(int64_t parameter) const;

  Value::Items groups;
  std::map<int64_t, Value> states;
  std::map<int64_t, Value> group_steps;
};

// Collects the numbers that an optimizer keeps for each parameter, such as step counts. AddTo makes
// each key the object optimizer.<key>, which is one value if all parameters agree, and otherwise a
// dict by their names.
class Scalars {
 public:
  void Set(const std::string& key, const std::string& parameter, const Value& value);
  // Records whether `stored`, a step count as the file has it, is a plain integer.
  void SetStepKind(const Value& stored) { has_integer_step_ = stored.kind() == Value::Kind::kInt; }
  void AddTo(Assembly& assembly, const std::string& prefix) const;

 private:
  std::map<std::string, std::map<std::string, Value>> values_;
  bool has_integer_step_ = false;
};

// Returns a copy of the parameter group `group` whose entry "params" is `params`.
Value WithParams(const Value& group, Value::Items params);

// Adds optimizer.param_groups, where each number in "params" is replaced by `names[number]`.
void AddParamGroups(Assembly& assembly, const std::string& prefix, const Value::Items& groups,
                    const std::vector<std::vector<std::string>>& names, const TorchFile& file);

// Returns whether `key`, in the state of DeepSpeed's wrapper around the optimizer, holds or
// describes the flat buffers.
bool IsWrapperLayoutKey(std::string_view key);

// Adds as optimizer.<key> each entry of `wrapper` that IsWrapperLayoutKey does not match, such as
// the loss scaler.
void AddWrapperState(Assembly& assembly, const std::string& prefix, const Value& wrapper,
                     const TorchFile& file);

// Adds `value` as the object `name`, or as tensors and objects under `name` if it holds any tensor.
// Returns how the names were nested.
Nesting AddEntry(Assembly& assembly, const std::string& name, const Value& value,
                 const TorchFile& file);

// Returns whether `key`, in a model file, is one that the readers interpret themselves: the module,
// the optimizer, or a description of how the checkpoint is stored.
bool IsLayoutKey(std::string_view key);

// Adds the entries of the model file `file` that IsLayoutKey does not match: counters, the
// scheduler, and the client's state.
void AddEngineState(Assembly& assembly, const std::string& prefix, const TorchFile& file);

}  // namespace shardkeep::deepspeed
