// What a checkpoint holds besides weights and moments.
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

// This entry is there if the optimizer stored its step count as an integer, and not as a tensor.
inline constexpr std::string_view kIntegerStepKey = "deepspeed.integer_step";
// An entry with this prefix says that the object optimizer.<key> is a number that the optimizer
// keeps for each parameter, and no setting of DeepSpeed's wrapper.
inline constexpr std::string_view kScalarKeyPrefix = "deepspeed.scalar.";

// The state dict of a torch.optim.Optimizer, whose parameters are numbered.
struct OptimizerDict {
  explicit OptimizerDict(const Value* dict);

  const Value::Entries& StateOf(int64_t parameter) const;
  // Some optimizers count steps by group, and not by parameter.
  const Value* GroupStepOf(int64_t parameter) const;

  Value::Items groups;
  std::map<int64_t, Value> states;
  std::map<int64_t, Value> group_steps;
};

// Step counts and the like. Each becomes the object optimizer.<key>: one value if all parameters
// agree, and otherwise a dict by their names.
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

// A parameter group with other members.
Value WithParams(const Value& group, Value::Items params);

// Adds optimizer.param_groups, where each number in "params" is replaced by `names[number]`.
void AddParamGroups(Assembly& assembly, const std::string& prefix, const Value::Items& groups,
                    const std::vector<std::vector<std::string>>& names, const TorchFile& file);

// Whether a key of DeepSpeed's wrapper around the optimizer holds or describes its buffers.
bool IsWrapperLayoutKey(std::string_view key);

// Adds as optimizer.<key> the wrapper's other entries, such as the loss scaler.
void AddWrapperState(Assembly& assembly, const std::string& prefix, const Value& wrapper,
                     const TorchFile& file);

// Adds one object, or tensors and objects if `value` holds any tensor.
Nesting AddEntry(Assembly& assembly, const std::string& name, const Value& value,
                 const TorchFile& file);

// Whether a key of a model file describes how the checkpoint is stored, and not the training.
bool IsLayoutKey(std::string_view key);

// Adds the other entries of a model file: counters, the scheduler, and the client's state.
void AddEngineState(Assembly& assembly, const std::string& prefix, const TorchFile& file);

}  // namespace shardkeep::deepspeed
