#include "convert/formats/deepspeed/model_states.h"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "ckpt/base/text.h"
#include "ckpt/memory/cast.h"
#include "ckpt/model/limits.h"
#include "convert/formats/deepspeed/small_state.h"

namespace shardkeep::deepspeed {
namespace {

Group ParseShapes(const Value* shapes, const TorchFile& file) {
  Group group;
  double total = 0;
  for (const auto& [key, value] : EntriesOf(shapes)) {
    const std::optional<std::string> name = StringOf(&key);
    const std::optional<Dims> shape = DimsOf(&value);
    if (!name || !shape || shape->size() > kMaxDimensions ||
        std::ranges::any_of(*shape, [](int64_t extent) { return extent < 0; })) {
      FailMalformed(file, fmt::format("the parameter {} has no valid shape", FormatValue(key)));
    }
    double count = 1;
    for (const int64_t extent : *shape) count *= std::max<int64_t>(extent, 1);
    total += count;
    if (total > kMaxElements) FailMalformed(file, "its parameters are impossibly large");
    group.push_back({*name, *shape});
  }
  return group;
}

void CheckSameSave(const TorchFile& file, const TorchFile& first) {
  for (const char* key :
       {"global_steps", "dp_world_size", "ds_version", "param_shapes", "frozen_param_shapes"}) {
    const Value* own = FindField(file.root, key);
    const Value* other = FindField(first.root, key);
    const Value a = own != nullptr ? *own : Value();
    const Value b = other != nullptr ? *other : Value();
    if (a == b) continue;
    FailMixed(file.path, first.path,
              fmt::format("{} is {} here and {} there", key, FormatValue(a), FormatValue(b)));
  }
}

void CollectFragments(const TorchFile& file,
                      std::map<std::string, std::vector<StoredArray>>& fragments) {
  for (const auto& [key, value] : EntriesOf(FindField(file.root, "frozen_param_fragments"))) {
    const StoredArray* array = file.ArrayOf(&value);
    if (array != nullptr) fragments[KeyName(key)].push_back(*array);
  }
}

// Adds the frozen parameters of ZeRO stage 3 from the ranks' pieces. Besides rank 0's pickle, it
// keeps only one in memory at a time.
void AddPartitionedFrozen(const Tag& tag, const std::string& model, const ModelStates& states,
                          int64_t ranks) {
  std::map<std::string, std::vector<StoredArray>> fragments;
  CollectFragments(states.file, fragments);
  for (int64_t rank = 1; rank < ranks; ++rank) {
    const LoadedFile file = tag.Load(PartitionedModelFileName(rank, states.model_rank),
                                     fmt::format("the model state of rank {} of {}", rank, ranks));
    CheckSameSave(file, states.file);
    CollectFragments(file, fragments);
  }
  const Value* shapes = FindField(states.file.root, "frozen_param_shapes");
  for (const Parameter& parameter : ParseShapes(shapes, states.file)) {
    const std::vector<StoredArray>& pieces = fragments[parameter.name];
    // A parameter that was frozen after the optimizer was made has been added from its master
    // weights.
    if (tag.assembly().HasTensor(model + parameter.name)) continue;
    if (std::ssize(pieces) != ranks ||
        FindMisfit({parameter}, Partitioning::kByParameter, pieces)) {
      tag.assembly().LeaveOut(model + parameter.name,
                              "it is frozen, and the ranks' pieces do not make up its shape");
      continue;
    }
    StoredTensor tensor = JoinPartitions({parameter}, Partitioning::kByParameter, pieces)[0];
    tag.assembly().AddTensor(model + parameter.name, tensor.dtype, tensor.shape, tensor.chunks());
  }
}

// Adds as replicas the second copies of frozen parameters that ZeRO stage 2 stores.
void AddWholeFrozen(Assembly& assembly, const std::string& model, const ModelStates& states) {
  std::map<std::string, std::vector<StoredArray>> fragments;
  CollectFragments(states.file, fragments);
  for (const auto& [name, arrays] : fragments) {
    const StoredArray& copy = arrays[0];
    const StoredArray* weights = states.WholeWeights(name, copy.shape);
    if (weights != nullptr && weights->dtype == copy.dtype && *weights != copy)
      assembly.AddReplica(model + name, WholeChunk(copy));
  }
}

void AddRoundedMasters(Assembly& assembly, const std::string& model, const ModelStates& states,
                       const StoredTensors& masters) {
  for (const auto& [name, master] : masters) {
    if (states.WholeWeights(name, master.shape) != nullptr) continue;
    // The module's state dict has this parameter under another name, or has left it out by choice.
    if (!states.partitioned && !states.module.empty() && !states.module.contains(name)) continue;
    assembly.AddTensor(model + name, states.DTypeOf(name), master.shape, master.chunks());
  }
}

}  // namespace

const StoredArray* ModelStates::WholeWeights(const std::string& name, const Dims& shape) const {
  const auto found = module.find(name);
  if (partitioned || found == module.end()) return nullptr;
  const StoredArray* array = file.ArrayOf(&found->second);
  return array != nullptr && array->shape == shape ? array : nullptr;
}

DType ModelStates::DTypeOf(const std::string& name) const {
  const auto found = module.find(name);
  const StoredArray* array = found != module.end() ? file.ArrayOf(&found->second) : nullptr;
  if (array != nullptr && IsCastable(array->dtype)) return array->dtype;
  const auto is_enabled = [&](std::string_view section) {
    const Value* config = FindField(file.root, "ds_config");
    return BoolOf(FieldOf(FieldOf(config, section), "enabled")).value_or(false);
  };
  if (is_enabled("bf16") || is_enabled("bfloat16")) return DType::kBF16;
  return is_enabled("fp16") ? DType::kF16 : DType::kF32;
}

int64_t ModelStates::ModelRankCount() const {
  static constexpr int64_t kMaxDegree = 1 << 24;
  const auto degree = [](const Value* value) {
    return std::clamp<int64_t>(IntOf(value).value_or(1), 1, kMaxDegree);
  };
  // These newer fields are preferred, since mp_world_size also counts sequence parallelism, which
  // cuts no weights.
  const Value* degrees = FindField(file.root, "checkpoint_parallel_dimensions");
  if (degrees == nullptr) return degree(FindField(file.root, "mp_world_size"));
  return degree(FindField(*degrees, "tp_degree")) * degree(FindField(*degrees, "pp_degree"));
}

ModelStates LoadModelStates(const Tag& tag, int64_t model_rank) {
  ModelStates states;
  states.model_rank = model_rank;
  states.partitioned = tag.listing().models.empty() && !tag.listing().partitioned_models.empty();
  states.file = tag.Load(
      states.partitioned ? PartitionedModelFileName(0, model_rank) : ModelFileName(model_rank),
      "the model's buffers, and the names and shapes of its parameters");
  const Value* module = FindField(states.file.root, "module");
  if (module == nullptr) FailMalformed(states.file, "it has no entry 'module'");
  for (const auto& [key, value] : EntriesOf(module)) states.module.emplace(KeyName(key), value);
  states.groups = ParseGroups(states.file);
  return states;
}

std::vector<Group> ParseGroups(const TorchFile& file) {
  const Value* shapes = FindField(file.root, "param_shapes");
  if (!EntriesOf(shapes).empty()) return {ParseShapes(shapes, file)};
  std::vector<Group> groups;
  for (const Value& group : ItemsOf(shapes)) groups.push_back(ParseShapes(&group, file));
  return groups;
}

void AddTies(Assembly& assembly, const std::string& model, const ModelStates& states) {
  for (const auto& [alias, owner] : EntriesOf(FindField(states.file.root, "shared_params"))) {
    const std::string name = model + KeyName(alias);
    const std::string target = model + KeyName(owner);
    if (assembly.HasTensor(target) && !assembly.HasTensor(name)) assembly.AddAlias(name, target);
  }
}

std::set<std::string> BufferNames(const TorchFile& file) {
  std::set<std::string> names;
  for (const Value& name : ItemsOf(FindField(file.root, "buffer_names")))
    names.insert(KeyName(name));
  return names;
}

void AddWeights(const Tag& tag, const std::string& prefix, const ModelStates& states,
                const StoredTensors& masters, int64_t ranks) {
  Assembly& assembly = tag.assembly();
  const std::string model = prefix + "model.";
  const Value& root = states.file.root;
  AddRoundedMasters(assembly, model, states, masters);
  if (states.partitioned) AddPartitionedFrozen(tag, model, states, std::max<int64_t>(ranks, 1));

  AddTies(assembly, model, states);

  const std::set<std::string> buffers = BufferNames(states.file);
  for (const auto& [key, value] : EntriesOf(FindField(root, "module"))) {
    const std::string name = KeyName(key);
    if (assembly.HasTensor(model + name)) continue;
    const StoredArray* array = states.partitioned ? states.file.ArrayOf(&value) : nullptr;
    // A placeholder is empty, except that old versions of DeepSpeed put one element in it.
    if (array != nullptr && (array->shape == Dims{0} || array->shape == Dims{1}) &&
        !buffers.contains(name) && !name.ends_with("_extra_state")) {
      assembly.LeaveOut(model + name, "stage 3 saved only a placeholder for it");
    } else {
      AddEntry(assembly, model + name, value, states.file);
    }
  }
  if (!states.partitioned) AddWholeFrozen(assembly, model, states);
}

}  // namespace shardkeep::deepspeed
