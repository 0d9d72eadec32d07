#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "train/model/context_parallel.h"
#include "train/model/spec.h"
#include "train/model/tensor_parallel.h"
#include "train/model/weight_split.h"
#include "train/strategy/model.h"

namespace shardkeep::train {

// What the layers of one rank's model share, and where they declare their parameters.
class LayerEnvironment {
 public:
  // Collective. All arguments but `options` are borrowed.
  LayerEnvironment(const TransformerSpec& spec, const ModelOptions& options, Topology& topology,
                   Device& device, Memory& memory);

  // This rank's parts of the named weights, one after the other. They have equally many
  // sharers. Null if the names are empty, as those of absent biases are. Names that the rank has
  // already give the same parameter again.
  Parameter* Declare(const std::vector<std::string>& names);
  // Those that have been declared since the last call.
  std::vector<Parameter*> TakeDeclared() { return std::exchange(declared_, {}); }

  Buffer Take(Extent rows, int64_t columns) const {
    return memory.Take(options.dtype, rows, columns);
  }

  // Of activations outside the tensor-parallel regions.
  Dropout DropoutOutside(float rate, uint16_t site, const Tokens& tokens, const Pass& pass) const;

  const TransformerSpec& spec;
  const ModelOptions options;
  Ops& ops;
  Memory& memory;
  const TensorParallel tensor;
  const ContextParallel context;
  const WeightSplit split;
  const Buffer rotary_table;

 private:
  // The stages that use a weight, for those that several do.
  std::map<std::string, Collectives*> tied_stages_;
  Collectives* kv_sharers_;  // The ranks with this rank's key/value head, if there are others.
  std::map<std::string, Parameter> parameters_;  // By their first names.
  std::vector<Parameter*> declared_;
};

// For one that may be null.
inline Matrix WeightOf(const Parameter* parameter) {
  return parameter != nullptr ? parameter->weight : Matrix();
}
inline Matrix GradOf(const Parameter* parameter) {
  return parameter != nullptr ? parameter->grad : Matrix();
}

}  // namespace shardkeep::train
