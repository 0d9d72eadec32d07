// Sorts the tensors and objects of any Source into the parts that a universal checkpoint needs.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "ckpt/context.h"
#include "ckpt/model/source.h"

namespace shardkeep::deepspeed {

// The parts of a Source. Tensors are given as indices into Source::tensors().
struct TrainingState {
  // What the optimizer keeps for one parameter.
  struct Optimized {
    // The tensors that have the parameter's shape, by keys such as "master" and "exp_avg".
    std::map<std::string, size_t> tensors;
    Value step;
  };

  std::string prefix;                     // The prefix that the weights' names have in the source.
  std::map<std::string, size_t> weights;  // Parameters and buffers, by the model's own names.
  std::map<std::string, Optimized> optimized;
  Value::Items groups;  // Dicts of hyperparameters, whose "params" are names.
  // The settings of DeepSpeed's optimizer wrapper, such as the loss scaler.
  Value::Entries wrapper;
  std::vector<std::string> others;  // The names of all remaining tensors and objects.
  // True if the optimizer counts its steps in an integer, as the fused ones do, and not in a
  // tensor.
  bool has_integer_step = false;
};

// Returns the parts of `source`. Throws Error (kInvalidArgument) if there are no weights, or if it
// is not certain which of them the optimizer state belongs to. Throws Error (kUnsupported) for
// state that DeepSpeed could not load.
TrainingState FindTrainingState(const Source& source, const Context& context);

}  // namespace shardkeep::deepspeed
