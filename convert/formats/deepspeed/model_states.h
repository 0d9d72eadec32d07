// The *_model_states.pt files, which every kind of DeepSpeed checkpoint has.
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

// Those of one model-parallel rank.
struct ModelStates {
  LoadedFile file;  // Of data-parallel rank 0.
  int64_t model_rank = 0;
  bool partitioned = false;             // Stage 3, whose module has placeholders for parameters.
  std::map<std::string, Value> module;  // The entries of its state dict.
  std::vector<Group> groups;            // Empty without ZeRO.

  // Null unless the module holds all of this parameter's weights.
  const StoredArray* WholeWeights(const std::string& name, const Dims& shape) const;
  // The dtype that a parameter was trained in.
  DType DTypeOf(const std::string& name) const;
  // How many model-parallel ranks saved.
  int64_t ModelRankCount() const;
};

ModelStates LoadModelStates(const Tag& tag, int64_t model_rank);

// Parses the entry "param_shapes" of a file. Empty if there is none.
std::vector<Group> ParseGroups(const TorchFile& file);

std::set<std::string> BufferNames(const TorchFile& file);

// Adds the second names of the tensors under `model` that the Assembly has so far. Weights that
// come whole from the module need none of this, as they share a storage.
void AddTies(Assembly& assembly, const std::string& model, const ModelStates& states);

// Adds model.<name> for each parameter and buffer. Weights that the module lacks are `masters`,
// rounded. In stage 3 it reads the files of all `ranks`, which share the frozen parameters.
void AddWeights(const Tag& tag, const std::string& prefix, const ModelStates& states,
                const StoredTensors& masters, int64_t ranks);

}  // namespace shardkeep::deepspeed
