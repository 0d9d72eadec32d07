// The context in which the layers of a transformer are built and run.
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

// Holds what all layers of one rank's model share, such as the device's operations and the parallel
// groups. It also owns the parameters that the layers declare.
class LayerEnvironment {
 public:
  // The environment borrows all arguments but `options`. All ranks must call this together.
  LayerEnvironment(const TransformerSpec& spec, const ModelOptions& options, Topology& topology,
                   Device& device, Memory& memory);

  // Returns one parameter that holds this rank's parts of the weights `names`, one after the other.
  // WeightSplit::SharersOf must be the same for all of them. Returns null if the first name is
  // empty, as that of an absent bias is. Declaring the same names again returns the same parameter.
  Parameter* Declare(const std::vector<std::string>& names);
  // Returns the parameters that have been declared since the last call.
  std::vector<Parameter*> TakeDeclared() { return std::exchange(declared_, {}); }

  Buffer Take(Extent rows, int64_t columns) const {
    return memory.Take(options.dtype, rows, columns);
  }

  // Returns the dropout for activations outside the tensor-parallel regions.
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
  // The group of pipeline stages that use a weight, for each weight that several stages use.
  std::map<std::string, Collectives*> tied_stages_;
  // The ranks with this rank's key/value head, or null if no other rank has it.
  Collectives* kv_sharers_;
  // The parameters, each under the name of its first weight.
  std::map<std::string, Parameter> parameters_;
  std::vector<Parameter*> declared_;
};

// These return the weight or the gradient of `parameter`, or an absent Matrix if it is null.
inline Matrix WeightOf(const Parameter* parameter) {
  return parameter != nullptr ? parameter->weight : Matrix();
}
inline Matrix GradOf(const Parameter* parameter) {
  return parameter != nullptr ? parameter->grad : Matrix();
}

}  // namespace shardkeep::train
