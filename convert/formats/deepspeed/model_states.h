// Reads the *_model_states.pt files, which every kind of DeepSpeed checkpoint has.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "convert/formats/deepspeed/partitions.h"
#include "convert/formats/deepspeed/tag.h"

namespace shardkeep::deepspeed {

using StoredTensors = std::map<std::string, StoredTensor>;

// The model's state on one model-parallel rank.
struct ModelStates {
  LoadedFile file;  // The file that data-parallel rank 0 saved.
  int64_t model_rank = 0;
  // True for ZeRO stage 3, whose module has only placeholders for its parameters.
  bool partitioned = false;
  std::map<std::string, Value> module;  // The entries of the module's state dict.
  std::vector<Group> groups;  // The optimizer's parameter groups. The list is empty without ZeRO.

  // Returns the weights of the parameter `name`, or null unless the module holds them whole, with
  // this `shape`.
  const StoredArray* WholeWeights(const std::string& name, const Dims& shape) const;
  // Returns the dtype that the parameter `name` was trained in.
  DType DTypeOf(const std::string& name) const;
  // Returns the number of model-parallel ranks that saved.
  int64_t ModelRankCount() const;
};

ModelStates LoadModelStates(const Tag& tag, int64_t model_rank);

// Returns the groups in the entry "param_shapes" of `file`, or none if it has no such entry. Throws
// Error (kCorrupt) if a shape is not valid.
std::vector<Group> ParseGroups(const TorchFile& file);

std::set<std::string> BufferNames(const TorchFile& file);

// Adds aliases for the tied tensors that `assembly` has so far under the prefix `model`. Weights
// that come whole from the module do not need this, since their shared storage makes them aliases.
void AddTies(Assembly& assembly, const std::string& model, const ModelStates& states);

// Adds <prefix>model.<name> for each parameter and buffer. A parameter is rounded from `masters` if
// the module lists it but does not hold it whole, if the module is empty, and always in ZeRO stage
// 3. In that stage this reads the model files of all `ranks` data-parallel ranks, since each holds
// a piece of the frozen parameters.
void AddWeights(const Tag& tag, const std::string& prefix, const ModelStates& states,
                const StoredTensors& masters, int64_t ranks);

}  // namespace shardkeep::deepspeed
